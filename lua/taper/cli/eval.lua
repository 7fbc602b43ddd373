-- taper eval: measures a language model's perplexity on a text, in any precision.
local command = require "taper.cli.model_options"
local evaluate = require "taper.lab.evaluate"
local text = require "taper.internal.text"

return function(args)
  local description = "Measures a language model's perplexity on a text, in any precision."
  local results = evaluate.run(command.parse(args, "taper eval", description, evaluate.groups))
  local rows = { { "precision", "perplexity", "loss" } }
  for i, result in ipairs(results) do
    local perplexity = result.perplexity and ("%.3f"):format(result.perplexity) or "-"
    rows[i + 1] = { result.precision, perplexity, ("%.4f"):format(result.loss) }
  end
  print(("%s on %s"):format(results.tokens and results.tokens .. " tokens" or "The model's own objective",
    results.device))
  print(text.grid("lrr", rows))
  return 0
end
