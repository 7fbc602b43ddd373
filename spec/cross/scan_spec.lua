-- tp.scan against a Python loop in PyTorch: values and gradients, on empty, odd and strided shapes.
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"
local tp = require "taper"

local TOLERANCES = { float64 = { rtol = 1e-10, atol = 1e-10 }, float32 = { rtol = 2e-4, atol = 2e-4 } }

-- Each `step` is given h (batch, width), one entry each of a and b (length, batch, width), and w (width, width).
local CASES = {
  { step = "a:sigmoid() * h + b", torch = "a.sigmoid() * h + b" },
  { step = "w:sum(1):cos() * h + a * b", torch = "w.sum(0).cos() * h + a * b", reverse = true },
  { step = "h:maximum(a):tanh() - b:mean(1)", torch = "h.maximum(a).tanh() - b.mean(0)", needs_batch = true },
  { step = "(h:matmul(w) * 0.3 + a):tanh() * b", torch = "(h @ w * 0.3 + a).tanh() * b" },
  { step = "(h + a):softmax(-1):matmul(w:t()) + b", torch = "(h + a).softmax(-1) @ w.T + b", reverse = true },
}

local FORMS = {
  { name = "odd sizes", 7, 3, 5 },
  { name = "strided inputs", 6, 5, 3, strided = true },
  { name = "a long and wide scan", 65, 9, 33 },
  { name = "one step", 1, 2, 3 },
  { name = "no steps", 0, 2, 3 },
  { name = "an empty batch", 4, 0, 3 },
}

local function scanner(case)
  local step = assert(loadstring("local h, a, b, w = ... return " .. case.step))
  return function(first, as, bs, w)
    local last, states = tp.scan(function(h, x)
      h = step(h, x[1], x[2], w)
      return h, h
    end, first, { as, bs }, { reverse = case.reverse })
    return tp.cat({ last:flatten(), states:flatten() })
  end
end

local function inputs_of(form, dtype)
  local function new(shape)
    if not form.strided then return tp.randn(shape, { dtype = dtype, device = "cpu" }) end
    shape[1], shape[2] = shape[2], 2 * shape[1]
    return tp.randn(shape, { dtype = dtype, device = "cpu" }):transpose(1, 2)[{ { 2, -1, 2 } }]
  end
  tp.seed(1)
  return { new({ form[2], form[3] }), new({ unpack(form) }), new({ unpack(form) }), new({ form[3], form[3] }) }
end

local trials = {}
for _, case in ipairs(CASES) do
  local torch = ("scan(lambda h, a, b, w: %s, h, a, b, w, %s)"):format(case.torch, case.reverse and "True" or "False")
  for _, form in ipairs(FORMS) do
    for dtype in pairs(form[2] == 0 and case.needs_batch and {} or TOLERANCES) do
      trials[#trials + 1] = {
        name = ("%s on %s of %s"):format(case.step, form.name, dtype),
        case = { torch = torch, uses = { "h", "a", "b", "w" }, fn = scanner(case) },
        inputs = inputs_of(form, dtype),
        tolerances = TOLERANCES,
        compiled = true,
      }
    end
  end
end

testing.each_device(function(device) oracle.declare(it, trials, device) end)
