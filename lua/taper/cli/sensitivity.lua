-- taper sensitivity: ranks what a recipe's roundings do to a model, and writes a recipe that spares the worst.
local command = require "taper.cli.model_options"
local sensitivity = require "taper.lab.sensitivity"

return function(args)
  local description = "Ranks what each rounding of a recipe does alone, and writes a recipe that spares the worst."
  local source, options = command.parse(args, "taper sensitivity", description, sensitivity.groups)
  print(sensitivity.text(sensitivity.run(source, options, "taper sensitivity " .. table.concat(args, " ")),
    options.top))
  return 0
end
