-- Memory-bound functions written as plain ops, and per-call costs. The sizes are those of peers/kernels.py.
local core = require "taper.internal.core"
local testing = require "taper.testing"
local timing = require "bench.timing"
local tp = require "taper"

local nn = tp.nn

local kernels = {}

local ROWS, SAMPLE = 65536, 32
local WIDE, NARROW = { ROWS, 3072 }, { 4 * ROWS, 768 }
local LOGITS = { 16384, 50304 }

local function randn(...)
  local tensors = {}
  for i, shape in ipairs({ ... }) do
    tensors[i] = tp.randn(shape, { dtype = "bfloat16" })
  end
  return tensors
end

local function with_bias(x, bias) return (x + bias):gelu({ approximate = "tanh" }) end
local function encode(x) return tp.hif8.cast(x, { saturate = true }) end

-- `run` is compiled and timed on `inputs()`. Its last result is checked on a sample: the last rows of each matrix, or
-- along the dimension that `cut` gives for an input. They go through `expect(sampled result, inputs...)`, or else
-- `run`, in float32 on the CPU.
local KERNELS = require "bench.scans"

KERNELS.bias_gelu = { inputs = function() return randn(WIDE, { 3072 }) end, run = with_bias }

KERNELS.bias_dropout_add = {
  inputs = function() return randn(WIDE, { 3072 }, WIDE) end,
  run = function(x, bias, residual) return nn.dropout(x + bias, 0.1) + residual end,
  expect = function(actual, x, bias, residual)
    local dropped = actual:eq(residual)
    testing.close(dropped:float():mean(), 0.1, { atol = 0.01 })
    return tp.where(dropped, residual, (x + bias) / 0.9 + residual)
  end,
}

KERNELS.lstm_cell = {
  inputs = function() return randn(WIDE, { ROWS, 768 }) end,
  run = function(gates, cell)
    local i, f, g, o = unpack(gates:chunk(4, -1))
    cell = f:sigmoid() * cell + i:sigmoid() * g:tanh()
    return cell, o:sigmoid() * cell:tanh()
  end,
}

KERNELS.residual_layernorm = {
  inputs = function() return randn(NARROW, NARROW, { 768 }, { 768 }) end,
  run = function(x, y, weight, bias)
    local total = x + y
    return total, nn.layer_norm(total, weight, bias)
  end,
}

KERNELS.softmax = { inputs = function() return randn(WIDE) end, run = function(x) return x:softmax(-1) end }

KERNELS.column_sum = { inputs = function() return randn(WIDE) end, run = function(x) return x:sum(1) end, cut = { 2 } }

KERNELS.transpose_add = {
  inputs = function() return randn({ 3072, ROWS }, WIDE) end,
  run = function(x, y) return x:t() + y end,
  cut = { 2 },
}

KERNELS.round_hif8 = {
  inputs = function() return randn(WIDE) end,
  run = function(x) return encode(x):dequantize() end,
  exact = true,
}

KERNELS.hif8_encode = {
  inputs = function() return randn(WIDE) end,
  run = function(x) return encode(x):codes() end,
  exact = true,
}

KERNELS.hif8_decode = {
  inputs = function() return { encode(randn(WIDE)[1]):codes() } end,
  run = function(codes) return tp.hif8.wrap(codes, "bfloat16"):dequantize() end,
  exact = true,
}

KERNELS.cross_entropy = {
  inputs = function() return { randn(LOGITS)[1], (tp.rand({ LOGITS[1] }) * 50257):long() } end,
  run = function(logits, targets)
    logits = logits:detach()
    logits.requires_grad = true
    local loss = nn.cross_entropy(logits, targets)
    return loss:detach(), tp.grad(loss, { logits })[1]
  end,
  cut = { 1, 1 },
  expect = function(_, logits, targets)
    local hit = tp.arange(0, LOGITS[2], { device = "cpu" }):eq(targets:unsqueeze(2))
    return (logits:softmax(-1) - hit:float()) / LOGITS[1]
  end,
}

local function sample(x, dim)
  if dim then x = x:narrow(dim, x:size(dim) - SAMPLE + 1, SAMPLE) end
  return x:is_floating_point() and x:cpu():float() or x:cpu()
end

local function last(...) return (select(-1, ...)) end

local function check(kernel, inputs, result)
  local sampled, actual = {}, sample(result, 1)
  for i, x in ipairs(inputs) do
    sampled[i] = sample(x, (kernel.cut or {})[i] or x:dim() == 2 and 1)
  end
  local expected = kernel.expect and kernel.expect(actual, unpack(sampled)) or last(kernel.run(unpack(sampled)))
  local typical = expected:float():abs():mean():item()
  testing.close(actual, expected, kernel.exact and { atol = 0 } or { rtol = 2 ^ -6, atol = 2 ^ -5 * typical })
end

local function bytes_of(...)
  local bytes = 0
  for _, x in ipairs({ ... }) do
    bytes = bytes + x:numel() * x:element_size()
  end
  return bytes
end

local function time_kernel(kernel)
  local inputs, compiled = kernel.inputs(), tp.compile(kernel.run)
  local results = { compiled(unpack(inputs)) }
  check(kernel, inputs, results[#results])
  local ms = timing.median_ms(function() compiled(unpack(inputs)) end)
  return { ms = ms, bytes = bytes_of(unpack(inputs)) + bytes_of(unpack(results)) }
end

local function checked_unscale(grads)
  local found, inverse = tp.zeros({ 1 }), tp.full({ 1 }, 0.999)
  local function unscale(list) tp.amp.unscale_(list, found, inverse) end
  local expected = grads[#grads]:cpu() * 0.999
  unscale(grads)
  testing.close(grads[#grads], expected)
  testing.close(found, { 0 })
  return unscale
end

local function gradients(sizes)
  local grads = {}
  for i, size in ipairs(sizes) do
    grads[i] = tp.randn({ size })
  end
  return grads
end

local function repeated(count, pattern, list)
  for i = 0, count * #pattern - 1 do
    list[#list + 1] = pattern[i % #pattern + 1]
  end
  return list
end

local BLOCK = { 768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 768 * 3072, 768 }

local OTHERS = {}

function OTHERS.unscale_gpt2()
  local grads = gradients(repeated(12, BLOCK, { 50304 * 768, 1024 * 768, 768, 768 }))
  local unscale = checked_unscale(grads)
  return { ms = timing.median_ms(function() unscale(grads) end), bytes = 2 * bytes_of(unpack(grads)) }
end

-- The host's cost for each tensor decides this one, so every call gets new gradients, as in a training loop.
function OTHERS.unscale_small()
  local sizes = repeated(10000, { 1024 }, {})
  return { ms = timing.fresh_ms(function() return gradients(sizes) end, checked_unscale(gradients(sizes))) }
end

function OTHERS.eager_op()
  local a, b = unpack(randn({ 64 }, { 64 }))
  testing.close(a + b, a:cpu() + b:cpu())
  local function add(count)
    for _ = 1, count do
      local _ = a + b
    end
  end
  local function launch(count) core.check(core.C.tp_cuda_launch_empty, core.C.TP_CUDA, count) end
  return { ms = timing.per_call_ms(add, 20000), empty_ms = timing.per_call_ms(launch, 20000) }
end

---Gives the function that checks each of job.names and then times it.
function kernels.prepare(job)
  tp.set_default_device("cuda")
  local function time(name) return (OTHERS[name] or time_kernel)(KERNELS[name]) end
  return function() return timing.each(job.names, time) end
end

return kernels
