local cases = require "spec.ops.linalg_cases"
local harness = require "spec.ops.harness"
local replicas = require("taper.testing.compiled").replicas
local testing = require "taper.testing"
local tp = require "taper"
local tree = require "taper.tensor.tree"

local linalg = tp.linalg
local ONE, ODD = cases.FORMS[1], cases.FORMS[2]
local TOLERANCES = cases.TOLERANCES

local function T(x) return x:transpose(-2, -1) end

describe("tp.linalg", function()
  for _, case in ipairs(cases) do
    if not case.call:find("detach") then
      it(case.call .. " has the first and second derivatives of finite differences", function()
        local operands = cases.used_by(case, cases.operands(ONE, "float64"))
        assert.gradients_match(case.fn, operands, { samples = 12 })
        assert.gradients_match(harness.recorded_gradients(case.fn), operands, { samples = 6 })
      end)
    end
  end

  it("gives empty results, and square factors of nothing as identities", function()
    assert.same({ 0, 3, 3 }, linalg.cholesky(tp.zeros({ 0, 3, 3 })):shape())
    assert.same({ 3, 0 }, linalg.solve(tp.eye(3), tp.zeros({ 3, 0 })):shape())
    assert.identical((linalg.qr(tp.zeros({ 3, 0 }), { mode = "complete" })), tp.eye(3))
    assert.identical((linalg.svd(tp.zeros({ 3, 0 }))), tp.eye(3))
  end)

  it("refuses what is no batch of float matrices, by name", function()
    local square, wide = tp.eye(3), tp.ones({ 2, 3 })
    for message, call in pairs({
      ["cholesky: needs square matrices, not shape %(2, 3%)"] = { linalg.cholesky, wide },
      ["qr: needs matrices, not shape %(3%)"] = { linalg.qr, tp.ones({ 3 }) },
      ["svd: needs float32 or float64, not bfloat16"] = { linalg.svd, wide:bfloat16() },
      ["inv: needs float32 or float64, not int64"] = { linalg.inv, square:long() },
      ["solve: the rows of %(3, 3%) and %(2, 3%) differ"] = { linalg.solve, square, wide },
      ["solve: the dtypes differ"] = { linalg.solve, square, square:double() },
      ["batches of .* do not broadcast"] = { linalg.solve, tp.ones({ 2, 3, 3 }), tp.ones({ 4, 3, 1 }) },
      ["solve_triangular: upper must be a boolean"] = { linalg.solve_triangular, square, square },
      ['qr: unknown mode "thin"'] = { linalg.qr, square, { mode = "thin" } },
      ["eigh: .*tensor"] = { linalg.eigh, { 1 } },
    }) do
      assert.error_matches(function() call[1](unpack(call, 2)) end, message)
    end
    local q = linalg.qr(wide:t():requires_grad_(), { mode = "complete" })
    assert.error_matches(function() q:sum():backward() end, "has no gradient for a matrix with more rows")
  end)

  it("gives the same factors on OpenBLAS's threads as on one", function()
    tp.seed(1)
    local a = tp.randn({ 300, 300 }):double() + 300 * tp.eye(300):double()
    local threaded = linalg.inv(a)
    finally(function() tp.deterministic(false) end)
    tp.deterministic(true)
    assert.close(threaded, linalg.inv(a))
  end)
end)

testing.each_device(function(device)
  ---Every line's value and gradients, as one function of the operands.
  local function every_line(named, compiled)
    local results = {}
    for i, case in ipairs(cases) do
      local waits = compiled and device ~= "cpu" and (case.call:find("eig") or case.call:find("svd"))
      results[i] = not waits and { harness.with_gradients(case.fn)(unpack(cases.used_by(case, named))) }
    end
    return results
  end

  local function check(run, form, dtype)
    local operands = cases.operands(form, dtype)
    local expected, found = every_line(operands), run(tree.fill(operands, replicas(tree.tensors(operands), device)))
    for i, case in ipairs(cases) do
      for j, y in ipairs(found[i] and expected[i] or {}) do
        local ok, why = pcall(testing.close, found[i][j]:cpu(), y, TOLERANCES[dtype])
        assert(ok, ("%s in %s, result %d: %s"):format(case.call, dtype, j, why))
      end
    end
  end

  it("tp.linalg gives the same in a compiled function", function()
    for _, form in ipairs(device == "cpu" and { ODD } or { ONE, ODD }) do
      local compiled = tp.compile(function(named) return every_line(named, true) end)
      check(compiled, form, "float32")
      check(compiled, form, "float32")
    end
  end)

  for _, form in ipairs(device == "cpu" and {} or cases.FORMS) do
    it("tp.linalg gives what the CPU does on " .. form.name, function()
      check(every_line, form, "float32")
      check(every_line, form, "float64")
    end)
  end

  describe("tp.linalg", function()
    local a, p, eye, near
    before_each(function()
      tp.seed(1)
      a, eye = tp.randn({ 2, 6, 4 }):double(), tp.eye(4):double():expand({ 2, 4, 4 })
      p, near = T(a):matmul(a) + eye, TOLERANCES.float64
    end)

    it("factors multiply back to the matrix", function()
      local l = linalg.cholesky(p)
      assert.close(l:matmul(T(l)), p, near)
      assert.identical(l, l:tril())
      assert.close(l:matmul(linalg.solve_triangular(l, T(a), { upper = false })), T(a), near)
      assert.close(p:matmul(linalg.solve(p, T(a))), T(a), near)
      assert.close(p:matmul(linalg.inv(p)), eye, near)
      local q, r = linalg.qr(a)
      assert.close(q:matmul(r), a, near)
      assert.close(T(q):matmul(q), eye, near)
      local values, vectors = linalg.eigh(p)
      assert.close((vectors * values:unsqueeze(2)):matmul(T(vectors)), p, near)
      assert.identical(values, (values:sort()))
      local u, s, vh = linalg.svd(a, { full_matrices = false })
      assert.close((u * s:unsqueeze(2)):matmul(vh), a, near)
      assert.close(s:square():flip(-1) + 1, values, near)
    end)

    it("reads only the triangle that it names", function()
      local spoiled = p:masked_fill(tp.ones({ 4, 4 }):triu(1):bool(), 0 / 0)
      assert.close(linalg.cholesky(spoiled), linalg.cholesky(p), near)
      assert.close(linalg.eigvalsh(spoiled), linalg.eigvalsh(p), near)
      assert.close(linalg.solve_triangular(spoiled, eye, { upper = false }), linalg.inv(p:tril()), near)
    end)

    it("names the first matrix that fails, eagerly and compiled, and works afterwards", function()
      local function with(value)
        local batch = tp.eye(3):expand({ 2, 3, 3, 3 }):clone()
        batch[{ 2, 2, 2, 2 }], batch[{ 2, 3, 1, 1 }] = value, value
        return batch
      end
      for message, call in pairs({
        ["cholesky: matrix 5 of the batch is not positive definite %(pivot 2 "] = { linalg.cholesky, -1 },
        ["cholesky: matrix 5 of the batch has an element that is not finite"] = { linalg.cholesky, 0 / 0 },
        ["inv: matrix 5 of the batch is singular %(pivot 2 "] = { linalg.inv, 0 },
        ["solve: matrix 5 of the batch is singular"] = { function(x) return linalg.solve(x, x) end, 0 },
        ["eigh: matrix 5 of the batch has an element that is not finite"] = { linalg.eigvalsh, math.huge },
        ["svd: matrix 5 of the batch has an element that is not finite"] = { linalg.svdvals, math.huge },
      }) do
        local compiled = tp.compile(call[1])
        if device ~= "cpu" and (message:find("^eigh") or message:find("^svd")) then
          assert.error_matches(function() compiled(with(2)) end, "cannot be part of a compiled function")
          compiled = nil
        end
        for _, fn in ipairs({ call[1], compiled }) do
          assert.error_matches(function() fn(with(call[2])):sum():item() end, message)
          assert.is_true(fn(with(2)):isfinite():all():item())
        end
      end
    end)

    it("makes orthogonal weights", function()
      for _, shape in ipairs({ { 4, 3, 3 }, { 9, 4 } }) do
        local w = tp.nn.init.orthogonal_(tp.empty(shape), 2):flatten(2)
        assert.close(shape[1] == 4 and w:matmul(w:t()) or w:t():matmul(w), 4 * tp.eye(4), { atol = 1e-5 })
      end
    end)
  end)
end)
