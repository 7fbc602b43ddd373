-- What the laboratory's specs share: a text, a user's model, and runs that are small and need no kernels.
local arguments = require "taper.internal.arguments"
local support = require "spec.support"

local samples = {}

samples.TEXT = ("the quick brown fox jumps over the lazy dog\n"):rep(20)

samples.MODEL = [[
local nn = require("taper").nn
return function(options)
  local width = options.width or 8
  return nn.Sequential(nn.Embedding(options.vocab, width), nn.Linear(width, width), nn.ReLU(),
    nn.Linear(width, options.vocab, { head = true }))
end
]]

---A folder with the text, the model and more files; and a function that gives options for a small run on them.
function samples.folder(more)
  local folder = support.folder(arguments.merged({ text = samples.TEXT, ["model.lua"] = samples.MODEL }, more))
  local base = { data = folder .. "/text", model = folder .. "/model.lua", device = "cpu", quiet = true }
  base.batch, base.length, base.steps, base.warmup, base.eval_batches = 2, 4, 4, 0, 1
  return folder, function(changes) return arguments.merged(base, changes) end
end

---Inside a describe: its specs run eagerly, and `warnings` collects what they write to stderr.
function samples.eagerly(before_each, after_each)
  local core, tp, warnings = require "taper.internal.core", require "taper", {}
  local warn = core.warn
  before_each(function()
    tp.set_compile(false)
    warnings.text = ""
    function core.warn(format, ...) warnings.text = warnings.text .. format:format(...) .. "\n" end
  end)
  after_each(function()
    tp.set_compile(true)
    core.warn = warn
  end)
  return warnings
end

return samples
