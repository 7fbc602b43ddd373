-- tp.linalg in float32. A case is named linalg_FUNCTION_BATCHxSIDE, perhaps with _cpu, as in peers/linalg.py.
local testing = require "taper.testing"
local timing = require "bench.timing"
local tp = require "taper"

local L = tp.linalg

local linalg = {}

local WARMUP, REPEATS = 2, 7

local function T(x) return x:transpose(-2, -1) end

-- Each has a call on a positive definite `a`, and a function that gives `a` again from it and the call's results.
local FUNCTIONS = {
  cholesky = { L.cholesky, function(_, l) return l:matmul(T(l)) end },
  triangular = {
    function(a) return L.solve_triangular(a, a, { upper = false }) end,
    function(a, y) return a:tril():matmul(y) end,
  },
  solve = { function(a) return L.solve(a, a) end, function(a, y) return a:matmul(y) end },
  inv = { L.inv, function(a, y) return a:matmul(y):matmul(a) end },
  qr = { L.qr, function(_, q, r) return q:matmul(r) end },
  eigh = { L.eigh, function(_, w, v) return (v * w:unsqueeze(2)):matmul(T(v)) end },
  svd = { L.svd, function(_, u, s, vh) return (u * s:unsqueeze(2)):matmul(vh) end },
}

local function time(name)
  local op, batch, side = name:match("^linalg_(%a+)_(%d+)x(%d+)")
  local call, restore = unpack(FUNCTIONS[op])
  local x = tp.randn({ tonumber(batch), tonumber(side), tonumber(side) })
  local a = x:matmul(T(x)) / tonumber(side) + tp.eye(tonumber(side))
  testing.close(restore(a, call(a)), a, { atol = 2e-3, rtol = 0 })
  return { ms = timing.median_ms(function() call(a) end, a:device(), WARMUP, REPEATS) }
end

---Gives the function that checks that the results of each of job.names multiply back, and then times it.
function linalg.prepare(job)
  tp.set_default_device(job.device)
  return function() return timing.each(job.names, time) end
end

return linalg
