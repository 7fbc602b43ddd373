local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

-- Each line: a mistake, and what its message must say. x is float32 (2, 3), and ids is int64 (2).
local MISTAKES = {
  { "x + tp.ones({ 4 })", "add: shapes (2, 3) and (4) do not broadcast" },
  { "x:matmul(x)", "matmul: inner sizes differ, (2, 3) and (2, 3)" },
  { "x:view({ 4 })", "view: cannot give shape (4) to a tensor of shape (2, 3)" },
  { "x:t():view({ 6 })", "use reshape" },
  { "x:view(6)", "view: a shape is a list such as {2, 3}, not 6" },
  { "x:view(2, 3)", "view: takes (shape), but got 3 as well; several sizes or dimensions go in a list such as {2, 3}" },
  { "x:expand({ 4, 3 })", "expand: shape (2, 3) does not broadcast to (4, 3)" },
  { "x:unflatten(2, { 2, -1 })", "unflatten: sizes (2, -1) do not make up a dimension of size 3" },
  { "x:permute({ 1, 1 })", "permute: each dimension of shape (2, 3) must appear once" },
  { "x:as_strided({ 7 }, { 1 })", "leaves a storage of 6 elements" },
  { "x:split({ 1, 1 }, 2)", "split: the lengths must add up" },
  { "x:pad({ 3, 0 }, { mode = 'reflect' })", "pad: 3 and 0 do not fit a dimension of size 3" },
  { "x:topk(4)", "topk: cannot take 4 from a dimension of size 3" },
  { "tp.cat({ x, x:t() })", "cat: shapes (2, 3) and (3, 2) differ" },
  { "tp.stack({ x, x:t() })", "stack: tensor 2 has shape (3, 2), but the first has (2, 3)" },
  { "tp.einsum('ij,jk', x, x)", "einsum: dimension 1 of operand 2 has size 2, but earlier it had 3" },
  { "tp.einsum('ij->k', x)", 'einsum: the result "k" must name dimensions of the operands' },
  { "tp.zeros({ -1 })", "shape (-1) has a negative size" },
  { "tp.zeros({ 2.5 })", "zeros: each size must be a whole number, not 2.5" },
  { "tp.zeros({ 2 ^ 40, 2 ^ 40 })", "has too many elements" },
  { "tp.zeros({ 1, 1, 1, 1, 1, 1, 1, 1, 1 })", "at most 8 dimensions" },
  { "tp.empty({ 2 ^ 50 }) -- #nosanitize", "out of memory" },
  { "tp.tensor({ { 1, 2 }, { 3 } })", "tensor: the table is ragged" },
  { "tp.frombytes('abc', 'float32', { 1 })", "takes 4 bytes, not 3" },
  { "x:item()", "item: the tensor must have one element, not shape (2, 3)" },
  { "x[1]:add_(x)", "add_: the result, float32 (2, 3), does not fit the tensor, float32 (3)" },
  { "x[1]:expand_as(x):zero_()", "cannot write a tensor whose elements overlap" },

  { "x:sum(0)", "sum: dimension 0 is out of range for 2 (positions count from 1" },
  { "x:sum({ 1, -2 })", "sum: dimension -2 is given twice" },
  { "x:softmax()", "softmax: the dimension must be a whole number, not nil" },
  { "x[0]", "index 0 is out of range for 2 (positions count from 1" },
  { "x[{ 1, 4 }]", "index 4 is out of range for 3" },
  { "x[1.5]", "must be a whole number, not 1.5" },
  { "x[{ 1, 1, 1 }]", "the key takes 3 dimensions, but the shape is (2, 3)" },
  { "x[{ { 2, 1, -1 } }]", "step must be positive" },
  { "x[{ nil, 1 }]", "write {} for a whole dimension" },
  { "x[true]", "index: expected a number, a range, a tensor" },
  { "x[x]", "indices must be integers, not float32" },
  { "x[x:t():gt(0)]", "a mask of shape (3, 2) does not fit dimensions (2, 3)" },
  { "x[ids + 5]:totable()", "index 5" },
  { "x[{ ids, ids - 1 }]:totable()", "index -1" },

  { "x:to('float')", 'to: unknown dtype "float" (known: bf16, bfloat16' },
  { "ids:mean()", "mean: not defined for int64" },
  { "ids:mul_(0.5)", "mul_: the result, float32 (2), does not fit the tensor, int64 (2)" },
  { "ids:requires_grad_()", "only floating tensors have gradients" },
  { "x:bitwise_and(1)", "bitwise_and: not defined for float32" },
  { "x:masked_fill(x, 0)", "masked_fill: the mask must be bool, not float32" },
  { "x:to('gpu')", '"gpu"' },
  { "x:to('cuda:63')", "cuda" },
  { "x:sum(1, { keepdims = true })", 'sum: unknown option "keepdims" (known: dtype, keepdim)' },
  { "x:add(x, { alpha = 2 })", "add: takes no options, and 2 operands" },
  { "x:round(2)", "round: takes no options, and 1 operand" },
  { "x:mean(1, true)", "mean: options must be a table, not true" },
  { "x:gelu({ approximate = 'fast' })", 'approximate must be "none" or "tanh"' },
  { "x + '1'", 'add: expected a tensor, got "1"' },
  { "x.sum()", "sum: expected a tensor, got nil" },
  { "x < 1", "use a:lt(b)" },
  { "tp.device_count(require('ffi').cast('char *', nil))", "device_count: the type must be a string" },
  { "tp.compile(tp.nonzero)(x)", "nonzero: the result's size depends on the values" },

  { "tp.zeros({ 2, nil, 3 })", "zeros: element 2 of the shape is nil" },
  { "tp.zeros({ 2, dtype = 'int32' })", 'zeros: the shape must be a list, but has the key "dtype"' },
  { "tp.tensor({ { 1, [3] = 3 } })", "tensor: element 2 of the data is nil" },
  { "tp.cat({ x, [3] = x })", "cat: element 2 of the tensors is nil" },
  { "tp.stack({ x, dim = 2 })", 'stack: the tensors must be a list, but has the key "dim"' },
  { "x:sum({ 1, keepdim = true })", 'sum: the dimensions must be a list, but has the key "keepdim"' },
  { "x:permute({ 2, 1, [4] = 3 })", "permute: element 3 of the order is nil" },
  { "x:roll({ 1, [3] = 1 }, 1)", "roll: element 2 of the shifts is nil" },
  { "x[{ { 1, 2, step = 2 } }]", 'index: a range must be a list, but has the key "step"' },
  { "x[{ [0] = 1 }]", "a key is a list with no gaps" },
  { "tp.grad({ x, [3] = x }, x)", "grad: element 2 of the outputs is nil" },
  { "tp.grad(x, x, { grad_outputs = { x, x } })", "grad: there is no output for grad_outputs[2]" },
  { "x:flip(1, 2)", "flip: takes (dim), but got 2 as well" },
  { "tp.add(x, x, x)", "add: takes no options, and 2 operands, but got a tensor as well" },
  { "x:max(x, { keepdim = true })", "but got a table as well" },
  { "tp.arange(3, {}, {})", "arange: takes its options last" },
  { "tp.eye(3, {}, {})", "eye: takes its options last" },
  { "x:backward({}, {})", "backward: takes its options last" },
  { "x:pad({ 1, 1 }, { mode = 'reflect', value = 2 })", 'only the mode "constant" takes a value' },
  { "x:addcmul(x, x, { value = false })", "option value must be a number or a tensor, not false" },
  { "x:requires_grad_(0)", "requires_grad: the value must be a boolean, not 0" },

  { "tp.tensor({ 3e9 }, { dtype = 'int32' })", "tensor: int32 cannot hold 3000000000" },
  { "tp.tensor({ 2 ^ 64 }, { dtype = 'int64' })", "int64 cannot hold" },
  { "tp.tensor({ 1e39 })", "float32 cannot hold" },
  { "tp.full({ 1 }, -1, { dtype = 'uint8' })", "full: uint8 cannot hold -1" },
  { "tp.full({ 1 }, math.huge, { dtype = 'e4m3' })", "e4m3 cannot hold inf" },
  { "x:half():fill_(1e5)", "float16 cannot hold 100000; for an infinity, write math.huge" },
  { "ids:fill_(0 / 0)", "int64 cannot hold" },
  { "ids:byte():scatter(1, ids, 256)", "scatter: uint8 cannot hold 256" },
  { "ids:byte():masked_fill(ids:eq(0), 256)", "uint8 cannot hold 256" },
  { "ids:byte():pad({ 1, 1 }, { value = 256 })", "uint8 cannot hold 256" },
  { "ids:int() + 3e9", "add: int32 cannot hold 3000000000" },
  { "ids:byte():mul_(256)", "mul: uint8 cannot hold 256" },
  { "ids:byte():clamp(256, 300)", "uint8 cannot hold 256" },
  { "x:half():masked_fill(x:eq(0), -1e5)", "float16 cannot hold -100000; for an infinity, write math.huge" },
  { "tp.tensor({ -1e9 }, { dtype = 'float16' })", "float16 cannot hold -1000000000" },
  { "ids:int():masked_fill(ids:eq(0), -1e10)", "int32 cannot hold -10000000000" },
  { "tp.div(x, x, 'floor')", 'but got "floor" as well' },
  { "tp.arange(257, { dtype = 'uint8' })", "arange: uint8 cannot hold 256" },
  { "tp.linspace(0, 1e5, 3, { dtype = 'float16' })", "linspace: float16 cannot hold 100000" },
  { "tp.randint(0, 257, { 1 }, { dtype = 'uint8' })", "randint: uint8 cannot hold 256" },
  { "tp.randperm(258, { dtype = 'bfloat16' })", "randperm: bfloat16 cannot hold 257" },
  { "x:bfloat16():uniform_(1.001, 1.002)", "uniform_: bfloat16 has no value from" },
}

describe("a mistake with tensors", function()
  testing.each_device(function()
    for _, mistake in ipairs(MISTAKES) do
      it(mistake[1], function()
        local x, ids = tp.ones({ 2, 3 }), tp.zeros({ 2 }, { dtype = "int64" })
        local ok, why =
          pcall(assert(loadstring("local tp, x, ids = ... local _ = " .. mistake[1], "=user")), tp, x, ids)
        assert.is_false(ok)
        assert.matches("^user:1: ", why)
        assert.matches(mistake[2], why, 1, true)
        assert.equal(6, x:sum():item())
      end)
    end
  end)

  it("says which piece is missing when there is no GPU", function()
    local script = 'require("taper").ones({ 1 }, { device = "cuda" })'
    local output, status = support.run({ "env", "CUDA_VISIBLE_DEVICES=", support.command, "-e", script })
    assert.equal(1, status)
    assert.is_truthy(output:find("driver") or output:find("GPU") or output:find("[Tt]oolkit"), output)
  end)
end)
