-- The command line of a command that takes a trained model.
local argparse = require "argparse"
local flags = require "taper.lab.flags"

local command = {}

---The model that the arguments name, and the other options.
---@param args string[]
---@param name string
---@param description string
---@param groups taper.lab.Group[]
---@return string source, table<string, any> options
function command.parse(args, name, description, groups)
  local parser = argparse(name, description):help_max_width(100):usage(("Usage: %s MODEL [OPTION...]"):format(name))
  parser:argument("MODEL", "a model's or a run's folder, or a name on the hub such as openai-community/gpt2")
  flags.declare(parser, groups)
  local options = parser:parse(args)
  local source = options.MODEL
  options.MODEL = nil
  return source, options
end

return command
