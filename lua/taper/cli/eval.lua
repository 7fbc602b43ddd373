-- taper eval: measures a language model's perplexity, divergence and accuracy, in any precision.
local command = require "taper.cli.model_options"
local evaluate = require "taper.lab.evaluate"
local text = require "taper.internal.text"
local utf8 = require "taper.internal.utf8"

local function percent(share, margin)
  return ("%.2f%%"):format(100 * share) .. (margin and (" +- %.2f"):format(100 * margin) or "")
end

---Each column's key in a result, and the text of its cell.
local COLUMNS = {
  { "perplexity", function(result) return ("%.3f"):format(result.perplexity) end },
  { "loss", function(result) return ("%.4f"):format(result.loss) end },
  { "divergence", function(result) return ("%.5f"):format(result.divergence) end },
  { "agreement", function(result) return percent(result.agreement) end },
  { "accuracy", function(result) return percent(result.accuracy, result.accuracy_error) end },
  { "normalized", function(result) return percent(result.normalized, result.normalized_error) end },
}

local function heading(results)
  local parts = { results[1].loss and (results.tokens and results.tokens .. " tokens" or "The model's own objective") }
  parts[#parts + 1] = results.questions and text.count(results.questions, "question")
  return ("%s on %s%s"):format(table.concat(parts, " and "), results.device,
    results.reference and ", against " .. results.reference or "")
end

return function(args)
  local description = "Measures a language model's perplexity, divergence and accuracy, in any precision."
  local results = evaluate.run(command.parse(args, "taper eval", description, evaluate.groups))
  local rows = { { "precision" } }
  for i, result in ipairs(results) do
    rows[i + 1] = { result.precision }
  end
  for _, column in ipairs(COLUMNS) do
    local key = column[1]
    if results[1][key] or key == "perplexity" and results[1].loss then
      table.insert(rows[1], key)
      for i, result in ipairs(results) do
        table.insert(rows[i + 1], result[key] and column[2](result) or "-")
      end
    end
  end
  print(utf8.printable(heading(results)))
  print(text.grid("l" .. ("r"):rep(#rows[1] - 1), rows))
  if results.saved then print(("Saved the model of the row %s."):format(results.saved)) end
  return 0
end
