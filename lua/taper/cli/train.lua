-- taper train: trains or fine-tunes a GPT on text.
local argparse = require "argparse"
local command = require "taper.train.command"
local core = require "taper.internal.core"

return function(args)
  local parser = argparse("taper train", "Trains or fine-tunes a GPT on text."):help_max_width(100)
  parser:usage("Usage: taper train --data PATH [OPTION...]\n       taper train --resume DIR [OPTION...]")
  command.options(parser)
  local result = command.run(parser:parse(args))
  if result.write_error then core.raise("the run is done, but %s", result.write_error) end
  return 0
end
