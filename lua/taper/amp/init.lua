-- Mixed precision: autocast, recipes for narrow formats, and loss scaling.

---@class taper.amp
---@field [string] any
local amp = { autocast = require("taper.amp.autocast").autocast }

local LAZY = {
  GradScaler = function() return require "taper.amp.scaler" end,
  recipe = function() return require("taper.amp.recipe").new end,
  unscale_ = function() return require("taper.amp.unscale").unscale_ end,
}

return setmetatable(amp, {
  __index = function(_, name)
    amp[name] = LAZY[name] and LAZY[name]()
    return rawget(amp, name)
  end,
})
