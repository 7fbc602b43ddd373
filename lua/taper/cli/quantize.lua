-- taper quantize: rounds a language model's weights to a narrow format, and writes a folder to serve.
local command = require "taper.cli.model_options"
local core = require "taper.internal.core"
local quantize = require "taper.lab.quantize"
local storage = require "taper.quantization.storage"
local text = require "taper.internal.text"
local utf8 = require "taper.internal.utf8"

return function(args)
  local description = "Rounds a language model's weights to a narrow format, and writes a folder to serve."
  local source, options = command.parse(args, "taper quantize", description, quantize.groups)
  if not (options.out or options.data or options.calibration) then
    core.raise("give --out DIR to save the model, or --data PATH to measure it")
  end
  local result = quantize.run(source, options)
  local found = result.comparison
  if found then
    print(("%d tokens of %s"):format(found.tokens, options.data and "the data" or "the calibration text's rest"))
    print(text.grid("lrrr", {
      { "model", "perplexity", "divergence", "agreement" },
      { "original", ("%.3f"):format(found.reference_perplexity), "", "" },
      { "quantised", ("%.3f"):format(found.perplexity), ("%.5f"):format(found.divergence),
        ("%.2f%%"):format(100 * found.agreement) },
    }))
  else
    print("Give --data PATH to see the perplexity and the divergence from the original.")
  end
  if options.out then
    print(utf8.printable(("Saved %s (%s) %s."):format(options.out, text.bytes(result.bytes), storage.describe(result))))
  end
  return 0
end
