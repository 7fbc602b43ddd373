-- Pointwise recurrences through tp.scan, as entries of the table in kernels.lua. PyTorch has no counterpart to time.
local tp = require "taper"

local function step(h, x)
  h = x[1] * h + x[2]
  return h, h
end

---A gated linear recurrence over `length` steps of `width` independent elements.
local function gated(length, width, dtype)
  local options = { dtype = dtype }
  return {
    inputs = function() return { tp.rand({ length, width }, options), tp.randn({ length, width }, options) } end,
    run = function(gates, xs)
      return select(2, tp.scan(step, tp.zeros_like(xs[1]), { gates, xs })):t()
    end,
    cut = { 2, 2 },
    expect = function(_, gates, xs)
      local states = {}
      for t = 1, length do
        states[t] = step(states[t - 1] or 0, { gates[t], xs[t] })
      end
      return tp.stack(states, 2)
    end,
  }
end

return { scan_gated = gated(4096, 8 * 4096, "bfloat16"), scan_gated_wide = gated(512, 32 * 8192, "float32") }
