-- The laboratory: the commands that train and measure, as Lua functions.
local arguments = require "taper.internal.arguments"

local lab = {}

---Does what `taper train` does. The options are its flags, with underscores: `{data = "notes/", weight_decay = 0}`.
---The result is that of tp.train.fit, with the `model` too.
---@param options table<string, any>
---@return taper.train.Result
function lab.train(options) return require("taper.lab.train")(options) end

---Does what `taper compare` does, but for printing the table. `precision` may be a list, and `vary` a table of lists:
---`{data = "notes/", precision = {"bf16", "mxfp4"}, vary = {lr = {1e-3, 3e-3}}, seeds = 2}`.
---@param options table<string, any>
---@return taper.lab.Comparison
function lab.compare(options) return require("taper.lab.compare").run(options) end

---Does what `taper eval` does, but for printing the table.
---@param model string a model's or a run's folder, or a name on the hub
---@param options table<string, any>
---@return taper.lab.Evaluation
function lab.evaluate(model, options) return require("taper.lab.evaluate").run(model, options) end

---Does what `taper quantize` does, but for printing the summary.
---@param model string a model's or a run's folder, or a name on the hub
---@param options table<string, any>
---@return taper.lab.Quantization
function lab.quantize(model, options) return require("taper.lab.quantize").run(model, options) end

---Does what `taper sensitivity` does, but for printing the ranking.
---@param model string a model's or a run's folder, or a name on the hub
---@param options table<string, any>
---@return taper.lab.Sensitivity
function lab.sensitivity(model, options) return require("taper.lab.sensitivity").run(model, options) end

---The options of a recipe that is `base`, but for some products, which stay in the autocast dtype:
---`widen("mxfp4", {["blocks.1.mlp.up"] = {"forward"}})`.
---@param base string|table a precision's word, a recipe, or its options
---@param kept table<string, taper.amp.Product[]> by the layer's path
---@return taper.amp.RecipeOptions
function lab.widen(base, kept) return require("taper.lab.widen").options(base, kept) end

return arguments.strict(lab, "lab.")
