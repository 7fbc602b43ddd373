-- The built-in recipes. docs/recipes.md gives their sources.
local formats = require "taper.precision.formats"
local merged = require("taper.internal.arguments").merged

local function uniform(format, scaling) return { input = format, weight = format, grad = format, scaling = scaling } end
local function fp8(scaling) return { input = "e4m3", weight = "e4m3", grad = "e5m2", scaling = scaling } end

local function variant(name, changes) return formats.format(merged(formats.format(name).definition, changes)) end

---"Pretraining Large Language Models with NVFP4" (NVIDIA, arXiv 2509.25149). Square blocks give both of a weight's
---products the same values. It left the last 8 of 52 layers wide.
local function nvidia(name, size, changes)
  local format = variant(name, changes)
  return {
    input = format,
    weight = variant(name, merged(changes, { block = { size, size } })),
    grad = { format = format, rounding = "stochastic" },
    products = { weight_grad = { hadamard = size } },
    layers = { { "", false, last = 0.15 } },
  }
end

return {
  fp8 = fp8("current"),
  ["fp8-current"] = fp8("current"),
  ["fp8-delayed"] = fp8("delayed"),
  ["fp8-block"] = uniform("e4m3", "block"),
  hif8 = uniform("hif8", "none"),
  ["hif8-pow2"] = uniform("hif8", "power_of_two"),
  ["hif8-current"] = uniform("hif8", "current"),
  ["hif8-delayed"] = uniform("hif8", "delayed"),
  mxfp8 = uniform("mxfp8"),
  ["mxfp8-rceil"] = uniform(variant("mxfp8", { scale_rule = "power_of_two" })),
  mxfp4 = uniform("mxfp4"),
  ["mxfp4-hadamard"] = nvidia("mxfp4", 32, { scale_rule = "power_of_two" }),
  nvfp4 = nvidia("nvfp4", 16, {}),
  hif4 = merged(uniform("hif4"), { products = { weight_grad = { hadamard = 16 } } }),
  int8 = uniform(variant("int8", { block = "row" })),
}
