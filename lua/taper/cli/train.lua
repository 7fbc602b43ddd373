-- taper train: trains or fine-tunes a GPT on text.
local argparse = require "argparse"
local command = require "taper.train.command"

return function(args)
  local parser = argparse("taper train", "Trains or fine-tunes a GPT on text."):help_max_width(100)
  parser:usage("Usage: taper train --data PATH [OPTION...]\n       taper train --resume DIR [OPTION...]")
  command.options(parser)
  command.run(parser:parse(args))
  return 0
end
