-- GPTQ (Frantar et al., arXiv 2210.17323): columns are rounded one by one, and each makes up for the errors of those
-- before it, so that the layer's outputs on the calibration text change least.
--
-- With XᵀX = L Lᵀ and E the weight's error, the outputs' squared error is |E L|². L is lower triangular, so column i of
-- E L depends only on columns i and later of E. Going from the last column back, each is therefore rounded towards the
-- value that would make its own term zero. This form (Chee et al., arXiv 2307.13304) needs no inverse.
local compile = require("taper.compile").compile
local linalg = require "taper.tensor.linalg"
local tp = require "taper.tensor"

local DAMPING = 0.01 -- of the mean of the diagonal
local PANEL = 64 -- columns whose errors reach all the others in one product

---@type taper.quantization.Method
local gptq = {}

function gptq.observe(x) return { gram = x:t():matmul(x) } end

---The order of the columns by rising energy, so that those that matter most are rounded first; and in that order the
---matrix whose entry (i, j) is the share of column j's error that column i takes on, which is 0 unless j > i.
local function feedback(gram)
  local order = gram:diagonal():argsort()
  local damping = (DAMPING * gram:diagonal():mean()):clamp_min(1e-30)
  local ordered = gram:index_select(1, order):index_select(2, order)
  local lower = linalg.cholesky((ordered + damping * tp.eye(#gram, { device = gram:device() })):cpu()):to(gram:device())
  return order, (lower / lower:diagonal()):tril(-1):t():contiguous()
end

---Rounds the columns `first` to `last`, and gives their errors. Those that are still to come are 0 meanwhile.
local function round_panel(column_error, columns, shares, first, last)
  local errors = tp.zeros_like(columns.weight:narrow(1, first, last - first + 1))
  local own_shares = shares:narrow(2, first, #errors)
  for i = last, first, -1 do
    local target = columns.target[i] + own_shares[i]:matmul(errors)
    errors[i - first + 1]:copy_(column_error(columns.weight[i], target, columns.step[i], columns.offset[i]))
  end
  return errors
end

function gptq.round(matrix)
  local grid = matrix:grid(matrix.weight)
  if not matrix.seen then return grid:pack(matrix.weight) end
  local order, shares = tp.scope(feedback, matrix.seen.gram)
  local columns = { weight = matrix.weight, target = matrix.weight, step = grid.step, offset = grid.offset }
  for name, x in pairs(columns) do
    columns[name] = x:t():index_select(1, order):contiguous() -- a row for each column
  end
  local column_error = compile(function(weight, ...) return weight - grid:nearest(...) end, { exact = true })
  for last = #order, 1, -PANEL do
    tp.scope(function()
      local first = math.max(1, last - PANEL + 1)
      local errors = round_panel(column_error, columns, shares, first, last)
      columns.weight:narrow(1, first, #errors):sub_(errors)
      local reach = shares:narrow(1, 1, first - 1):narrow(2, first, #errors)
      columns.target:narrow(1, 1, first - 1):add_(reach:matmul(errors))
    end)
  end
  return grid:pack(columns.weight:index_select(1, order:argsort()):t())
end

return gptq
