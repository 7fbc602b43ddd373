-- Loads every tensor method, and gathers the functions that the `taper` module exports for tensors.
local create = require "taper.tensor.create"
local handle = require "taper.tensor.handle"
local pointwise = require "taper.tensor.pointwise"
local product = require "taper.tensor.product"
local views = require "taper.tensor.views"
require "taper.tensor.convert"
require "taper.tensor.gather"
require "taper.tensor.reduce"

local functions = { is_tensor = handle.is_tensor, cat = views.cat, linear = product.linear, matmul = handle.Tensor.matmul }
for name, fn in pairs(create) do
  if name ~= "with_options" then functions[name] = fn end
end
for name in pairs(pointwise.rows) do
  functions[name] = pointwise.ops[name]
end

return functions
