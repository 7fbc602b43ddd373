-- Products of small whole numbers: every order of summing gives the same float32, even in FP8's short accumulator.
local arguments = require "taper.internal.arguments"
local assert = require "luassert"
local tp = require "taper"

local exact = {}

-- racecheck follows every shared access. On a card that others use too, a sound wait can then outlast the watchdog.
exact.RACECHECK = os.getenv("SANITIZER_TOOL") == "racecheck"

function exact.matrix(rows, columns, dtype, layout)
  if layout == "column" then return exact.matrix(columns, rows, dtype):t() end
  return ((tp.rand({ rows, columns }) * 5):floor() - 2):to(dtype)
end

---Runs a config against a float32 product. The comparison stays on the device unless there is a difference to report.
function exact.check(config, m, n, k, biased)
  tp.scope(function()
    local dtype = config.a or "bfloat16"
    local a = exact.matrix(m, k, dtype, config.a_layout)
    local b = exact.matrix(k, n, config.b or dtype, config.b_layout or "column")
    local bias = biased and exact.matrix(1, n, "float32")[1] or nil
    local y, product = tp.gemm.matmul(a, b, config, bias), a:float():matmul(b:float())
    local expected = (bias and product + bias or product):to(y:dtype())
    if not y:equal(expected) then assert.close(y, expected, { rtol = 0, atol = 0 }) end
  end)
end

---Checks every config that the tuner can pick for a kind of product: on few tiles with a long k, and on several waves.
function exact.check_candidates(kind)
  local problem = arguments.merged({ m = 1000, n = 520, k = 4112 }, kind)
  tp.gemm.tune(problem, { seconds = 1e-4, save = false, quiet = true })
  for _, config in ipairs(tp.gemm.candidates(problem)) do
    exact.check(config, problem.m, problem.n, problem.k, problem.bias)
    exact.check(config, 4200, problem.n + 2048, 1040, problem.bias)
  end
end

return exact
