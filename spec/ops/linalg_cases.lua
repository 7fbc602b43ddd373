-- The calls of tp.linalg that the specs make, each with PyTorch's, as one tensor. Of the operands, `s` is square,
-- `a` of any shape, `b` has as many rows as `s`, `c` is one such matrix, and `v` one such vector.
-- Eigenvectors and singular vectors have no fixed sign, so they are squared, or multiplied with their partners.
local tp = require "taper"

local LINES = {
  { "L.cholesky(s + T(s))", "L.cholesky(s + s.mT)" },
  { "L.cholesky(s + T(s), { upper = true })", "L.cholesky(s + s.mT, upper=True)" },
  { "L.solve_triangular(s, b, { upper = false })", "L.solve_triangular(s, b, upper=False)" },
  { "L.solve_triangular(T(s), c, { upper = true })", "L.solve_triangular(s.mT, c, upper=True)" },
  {
    "L.solve_triangular(s / 8, T(b), { upper = true, left = false, unitriangular = true })",
    "L.solve_triangular(s / 8, b.mT, upper=True, left=False, unitriangular=True)",
  },
  { "L.solve(s:flip(-1), b)", "L.solve(s.flip(-1), b)" },
  { "L.solve(s, v)", "L.solve(s, v)" },
  { "L.solve(s, b:sum(-1))", "L.solve(s, b.sum(-1))" },
  { "L.solve(s, tp.stack({ b, b * b }))", "L.solve(s, torch.stack([b, b * b]))" },
  { "L.solve(s, T(b), { left = false })", "L.solve(s, b.mT, left=False)" },
  { "L.inv(s:flip(-2))", "L.inv(s.flip(-2))" },
  { "join(L.qr(a))", "join(*L.qr(a))" },
  { "join(L.qr(T(a)))", "join(*L.qr(a.mT))" },
  { "select(2, L.qr(a, { mode = 'r' }))", "L.qr(a)[1]" },
  { "join(L.qr(a:detach(), { mode = 'complete' }))", "join(*L.qr(a.detach(), mode='complete'))" },
  { "join(L.eigh((s + T(s)) / 64)):square()", "join(*L.eigh((s + s.mT) / 64)).square()" },
  { "L.eigvalsh(s:detach(), { upper = true })", "L.eigvalsh(s.detach(), UPLO='U')" },
  { "L.eigvalsh(s + T(s))", "L.eigvalsh(s + s.mT)" },
  { "join(L.svd(a, { full_matrices = false })):square()", "join(*L.svd(a, full_matrices=False)).square()" },
  { "polar(L.svd(T(a)))", "polar(*L.svd(a.mT))" },
  { "polar(L.svd(a))", "polar(*L.svd(a))" },
  { "L.svdvals(a)", "L.svdvals(a)" },
  { "L.svdvals(T(a):detach())", "L.svdvals(a.mT.detach())" },
}

local function T(x) return x:transpose(-2, -1) end

local function join(...)
  local parts = {}
  for i, x in ipairs({ ... }) do
    parts[i] = x:flatten()
  end
  return tp.cat(parts)
end

local function polar(u, s, vh) return u:narrow(-1, 1, s:size(-1)):matmul(vh:narrow(-2, 1, s:size(-1))) end

local cases = {}

for i, line in ipairs(LINES) do
  local uses = {}
  for name in ("sabcv"):gmatch(".") do
    uses[#uses + 1] = line[2]:find("%f[%w_]" .. name .. "%f[^%w_]") and name or nil
  end
  local source = ("local tp, L, T, join, polar = ... return function(%s) return (%s) end"):format(
    table.concat(uses, ", "),
    line[1]
  )
  local fn = assert(loadstring(source, line[1]))(tp, tp.linalg, T, join, polar)
  cases[i] = { call = line[1], torch = line[2], uses = uses, fn = fn }
end

cases.TOLERANCES = { float64 = { rtol = 1e-9, atol = 1e-9 }, float32 = { rtol = 1e-3, atol = 1e-3 } }

cases.FORMS = {
  { name = "one matrix", batch = {}, rows = 5, cols = 3 },
  { name = "an odd batch", batch = { 2, 3 }, rows = 7, cols = 4 },
  { name = "strided matrices", batch = { 3 }, rows = 4, cols = 4, strided = true },
  { name = "single elements", batch = { 2 }, rows = 1, cols = 1 },
  { name = "a large matrix", batch = {}, rows = 70, cols = 37 },
  { name = "an empty batch", batch = { 0 }, rows = 3, cols = 2 },
  { name = "no columns", batch = { 2 }, rows = 3, cols = 0 },
  { name = "no rows", batch = { 2 }, rows = 0, cols = 2 },
}

---The operands by name, on the CPU. Their diagonals rise, which keeps them well conditioned and their values apart.
function cases.operands(form, dtype)
  tp.seed(1)
  local function matrices(cols, batch)
    local shape = { unpack(batch or form.batch) }
    shape[#shape + 1], shape[#shape + 2] = form.rows, cols
    local like = { dtype = dtype, device = "cpu" }
    local rows = tp.arange(0, form.rows, like):unsqueeze(2)
    local x = tp.rand(shape, like) - 0.5 + rows:eq(tp.arange(0, cols, like)) * (rows + 3)
    return form.strided and T(tp.stack({ T(x), T(x) }, -1):select(-1, 2)) or x
  end
  local s, c = matrices(form.rows), matrices(form.cols, {})
  return { s = s, a = matrices(form.cols), b = matrices(form.cols), c = c, v = c:sum(-1) }
end

function cases.used_by(case, named)
  local list = {}
  for i, name in ipairs(case.uses) do
    list[i] = named[name]
  end
  return list
end

return cases
