-- taper train: trains or fine-tunes a language model, or a model of your own.
local argparse = require "argparse"
local core = require "taper.internal.core"
local flags = require "taper.lab.flags"
local lab = require "taper.lab"

return function(args)
  local parser = argparse("taper train", "Trains or fine-tunes a language model, or a model of your own.")
  parser:usage("Usage: taper train --data PATH [OPTION...]\n       taper train --resume DIR [OPTION...]")
  flags.declare(parser:help_max_width(100))
  local result = lab.train(parser:parse(args))
  if result.write_error then core.raise("the run is done, but %s", result.write_error) end
  return 0
end
