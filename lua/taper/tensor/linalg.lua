-- tp.linalg: factorisations and solves of float32 or float64 matrices. A matrix is a tensor's last two dimensions, and
-- any before them are a batch.
local ffi = require "ffi"
local arguments = require "taper.internal.arguments"
local core = require "taper.internal.core"
local handle = require "taper.tensor.handle"

local C, make, pointer = core.C, handle.make, handle.pointer

local linalg = {}

---The transposed matrices if `flip`. What is no matrix is left for the op to refuse.
local function flipped(flip, x) return flip and handle.is_tensor(x) and x:dim() > 1 and x:transpose(-2, -1) or x end

---The lower triangular L with a = L Lᵀ, for a positive definite `a`. Only the lower triangle of `a` is read.
---@param a taper.Tensor
---@param options? {upper?: boolean} read the upper triangle, and give Lᵀ
---@return taper.Tensor
function linalg.cholesky(a, options)
  local upper = arguments.options("cholesky", options, { upper = false }).upper
  return flipped(upper, make(C.tp_cholesky, pointer("cholesky", flipped(upper, a))))
end

---The x with a x = b, reading one triangle of `a`. A zero on its diagonal gives infinities.
---@param a taper.Tensor
---@param b taper.Tensor
---@param options {upper: boolean, left?: boolean, unitriangular?: boolean} `left = false` solves x a = b;
---`unitriangular` takes the diagonal for ones
---@return taper.Tensor
function linalg.solve_triangular(a, b, options)
  local op = "solve_triangular"
  options = arguments.options(op, options, { upper = arguments.OPTIONAL, left = true, unitriangular = false })
  local right = not options.left
  local upper = arguments.typed(op, "upper", options.upper, "boolean") ~= right
  a, b = flipped(right, a), flipped(right, b)
  return flipped(right, make(C.tp_solve_triangular, pointer(op, a), pointer(op, b), upper, options.unitriangular))
end

---Whether `b` is one vector, or one for each matrix of `a`.
local function is_vectors(a, b)
  return b:dim() == 1 or table.concat(b:shape(), ",") == table.concat(a:shape(), ",", 1, a:dim() - 1)
end

---The x with a x = b, by LU factorisation with row pivoting. `b` is matrices, one vector, or a vector for each matrix.
---@param a taper.Tensor
---@param b taper.Tensor
---@param options? {left?: boolean} false solves x a = b, for matrices
---@return taper.Tensor
function linalg.solve(a, b, options)
  local right = not arguments.options("solve", options, { left = true }).left
  handle.peek("solve", a)
  handle.peek("solve", b)
  if not right and b:dim() > 0 and is_vectors(a, b) then
    b = b:unsqueeze(-1)
    return make(C.tp_solve, pointer("solve", a), pointer("solve", b)):select(-1, 1)
  end
  a, b = flipped(right, a), flipped(right, b)
  return flipped(right, make(C.tp_solve, pointer("solve", a), pointer("solve", b)))
end

---The inverse. To multiply by it, `solve` is faster and more exact.
---@param a taper.Tensor
---@return taper.Tensor
function linalg.inv(a) return make(C.tp_inverse, pointer("inv", a)) end

---@return any ...
local function factors(op, fn, count, a, vectors)
  local results = ffi.new("tp_tensor *[?]", count)
  core.attempt(fn, pointer(op, a), vectors, results)
  return unpack(handle.take(count, results), 1, count)
end

local QR_MODES = { reduced = C.TP_REDUCED_VECTORS, complete = C.TP_ALL_VECTORS, r = C.TP_NO_VECTORS }

---Q with orthonormal columns and the upper triangular R, with a = Q R.
---@param a taper.Tensor
---@param options? {mode?: "reduced"|"complete"|"r"} "complete" makes Q square, and "r" gives nil for it
---@return taper.Tensor q, taper.Tensor r
function linalg.qr(a, options)
  local mode = arguments.options("qr", options, { mode = "reduced" }).mode
  return factors("qr", C.tp_qr, 2, a, arguments.choice("qr", "mode", mode, QR_MODES))
end

local function eigh(op, a, options, vectors)
  return factors(op, C.tp_eigh, 2, flipped(arguments.options(op, options, { upper = false }).upper, a), vectors)
end

---The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns. Only its lower triangle is read.
---@param a taper.Tensor
---@param options? {upper?: boolean} read the upper triangle
---@return taper.Tensor values, taper.Tensor vectors
function linalg.eigh(a, options) return eigh("eigh", a, options, C.TP_ALL_VECTORS) end

---The values of `eigh` alone, which take less time.
---@param a taper.Tensor
---@param options? {upper?: boolean}
---@return taper.Tensor
function linalg.eigvalsh(a, options) return (eigh("eigvalsh", a, options, C.TP_NO_VECTORS)) end

---U, the falling singular values S, and Vᵀ, with a = U diag(S) Vᵀ.
---@param a taper.Tensor
---@param options? {full_matrices?: boolean} false gives only the vectors that have a value, instead of square U and Vᵀ
---@return taper.Tensor u, taper.Tensor s, taper.Tensor vh
function linalg.svd(a, options)
  local full = arguments.options("svd", options, { full_matrices = true }).full_matrices
  return factors("svd", C.tp_svd, 3, a, full and C.TP_ALL_VECTORS or C.TP_REDUCED_VECTORS)
end

---The values of `svd` alone, which take less time.
---@param a taper.Tensor
---@return taper.Tensor
function linalg.svdvals(a) return (select(2, factors("svdvals", C.tp_svd, 3, a, C.TP_NO_VECTORS))) end

return arguments.strict(linalg)
