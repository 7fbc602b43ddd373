local arguments = require "taper.internal.arguments"
local cases = require "spec.ops.cases"

-- Files of the tensor layer that have specs of their own.
local NOT_OPS = { autograd = true, control = true, hif8 = true, modes = true, scope = true }

describe("the table of ops", function()
  local Tensor, functions = require("taper.tensor.handle").Tensor, require "taper.tensor"

  -- What is not a function from values to values has specs of its own in spec/tensor and spec/autograd.
  -- So have scan, which takes a function, and grouped_matmul, whose counts must fit its rows.
  local ELSEWHERE = [[
    shape size dim stride storage_offset storage_id numel dtype stored_dtype element_size device overlaps
    is_floating_point is_contiguous is_tensor tensor frombytes empty item item_async totable tobytes tostring cpu cuda
    equal allclose rand randn randint randperm rand_like randn_like random_state normal_ uniform_ bernoulli bernoulli_
    multinomial finfo scan grouped_matmul]]

  it("has a line for every op", function()
    local covered, missing = {}, {}
    for name in ELSEWHERE:gmatch("%S+") do
      covered[name] = true
    end
    for _, case in ipairs(cases) do
      for name in case.call:gmatch("[:.]([%w_]+)%(") do
        covered[name], covered[name .. "_"] = true, true
      end
    end
    for _, group in ipairs({ Tensor, functions }) do
      for name, fn in pairs(group) do
        local file = debug.getinfo(arguments.original(fn), "S").source:match("taper/tensor/([%w_]+)%.lua$")
        if file and not NOT_OPS[file] and not covered[name] then missing[#missing + 1] = name end
      end
    end
    assert.same({}, missing)
  end)
end)
