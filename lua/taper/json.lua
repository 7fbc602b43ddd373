-- `tp.json`, for programs that require it by name.
return require "taper.io.json"
