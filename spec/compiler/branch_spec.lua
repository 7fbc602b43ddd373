-- tp.when in a compiled function or a fused region skips the library calls that only its writes need.
local testing = require "taper.testing"
local tp = require "taper"

local function kinds_of(fn, ...)
  local calls = {}
  for _, step in ipairs(tp.explain(fn, ...).steps) do
    local kind = step.name == "when" and "when" or "plain"
    if step.kind == "call" or step.schedule == "epilogue" then calls[#calls + 1] = kind end
  end
  return calls
end

---Runs `fn(state, x, ...)` eagerly and compiled for each list of flags, and compares the states and results.
local function follows_eager(fn, flag_lists, dtype)
  local function new_state()
    return { tp.ones({ 64, 64 }, { dtype = dtype }), tp.zeros({ 64, 64 }, { dtype = dtype }) }
  end
  local eager, compiled, step = new_state(), new_state(), tp.compile(fn, { exact = true })
  for _, flags in ipairs(flag_lists) do
    local x, a, b = tp.randint(-1, 2, { 64, 64 }):to(dtype or "float32"), tp.tensor(flags[1]), tp.tensor(flags[2] or 0)
    local expected, result = fn(eager, x, a, b), step(compiled, x, a, b)
    if expected then assert.close(result, expected) end
    assert.close(compiled[1], eager[1])
    assert.close(compiled[2], eager[2])
  end
  return kinds_of(step, compiled, tp.ones({ 64, 64 }, { dtype = dtype }), tp.tensor(1), tp.tensor(1))
end

local FLAGS = { { 0, 0 }, { 1, 0 }, { 0, 1 }, { 1, 1 }, { 0, 0 }, { 1, 1 } }

testing.each_device(function()
  describe("tp.when", function()
    for _, dtype in ipairs({ "float32", "bfloat16" }) do
      it("makes one branch of products and what lies between them, in " .. dtype, function()
        local calls = follows_eager(function(state, x, flag)
          tp.when(flag, function() state[1]:copy_(x:matmul(x):clamp(-1, 1):matmul(x:t()) * 2) end)
          state[2]:add_(state[1]:sign())
        end, FLAGS, dtype)
        assert.same({ "when" }, calls)
      end)
    end

    it("nests, and follows a write with a product of what it wrote", function()
      local calls = follows_eager(function(state, x, outer, inner)
        tp.when(outer, function()
          tp.when(inner, function() state[1][{ { 1, 32 } }]:copy_(x[{ { 1, 32 } }]:matmul(x)) end)
          state[2]:add_(state[1]:matmul(x))
        end)
      end, FLAGS)
      assert.same({ "when", "when" }, calls)
    end)

    it("writes over a temporary inside the branch, unless its old values are read too", function()
      for _, reads_old in ipairs({ false, true }) do
        follows_eager(function(state, x, flag)
          local y = x:matmul(x)
          if reads_old then state[2]:copy_(y:t()) end
          tp.when(flag, function() y:copy_(x:matmul(state[1]:sign()) + 1) end)
          state[1]:copy_(y:matmul(x))
          return y
        end, FLAGS)
      end
    end)

    it("leaves a norm of what it wrote to the kernel of the write, but no longer loop", function()
      for _, copies in ipairs({ 1, 2 }) do
        local function update(state, x, flag)
          tp.when(flag, function()
            local direction = (x + state[1]:add_(x)):expand({ copies, 64, 64 })
            direction = (direction / direction:square():sum():sqrt()):select(1, 1)
            state[2]:sub_(direction:matmul(x))
          end)
        end
        assert.same({ "when" }, follows_eager(update, FLAGS))
        local state, fused = { tp.ones({ 64, 64 }), tp.ones({ 64, 64 }) }, {}
        for _, step in ipairs(tp.explain(update, state, tp.ones({ 64, 64 }), tp.tensor(1)).steps) do
          local ops = table.concat(step.ops, " ")
          if ops:find("square") then fused[#fused + 1] = ops:find("where") ~= nil end
        end
        assert.same(copies == 1 and { true } or {}, fused)
      end
    end)

    it("skips a lookup between a write and a product", function()
      local x, total, ids = tp.ones({ 2, 2 }), tp.zeros({ 1, 2 }), tp.tensor({ 2 }, { dtype = "int64" })
      tp.compile(function(flag)
        tp.when(flag, function() total:add_(x:add_(1):index_select(1, ids):matmul(x)) end)
      end)(tp.tensor(false))
      assert.close(total:sum():item(), 0)
    end)

    it("still computes what it returns", function()
      local calls = follows_eager(function(state, x, flag)
        return tp.when(flag, function()
          local square = x:matmul(x)
          state[1]:copy_(square:matmul(x))
          return square
        end)
      end, FLAGS)
      assert.same({ "plain", "when" }, calls)
    end)

    it("skips a lookup with the indices of a skipped sort, and a scan", function()
      local calls = follows_eager(function(state, x, flag)
        tp.when(flag, function()
          state[1]:copy_(x:gather(2, x:argsort(2)))
          state[2]:copy_(tp.scan(function(h, row) return h:matmul(x):sign() + row end, x, x[{ { 1, 3 } }]))
        end)
      end, FLAGS)
      assert.is_nil(table.concat(calls):find("plain"))
    end)

    it("does not run the skipped work, whose bad index would be reported", function()
      local total, x, ids = tp.zeros({ 1, 2 }), tp.ones({ 2, 2 }), tp.tensor({ 2 }, { dtype = "int64" })
      local function add(flag) tp.when(flag, function() total:add_(x:matmul(x):index_select(1, ids)) end) end
      local runs = { tp.compile(add), function(flag) tp.fuse(add, flag) end }
      for _, run in ipairs(runs) do
        run(tp.tensor(false))
        assert.close(total:sum():item(), 0)
      end
      assert.error_matches(function()
        runs[1](tp.tensor(true))
        total:sum():item()
      end, "index")
    end)

    it("skips eigh in an optimiser's eager step", function()
      local Refreshing = tp.optim.Optimizer:extend("Refreshing", {})
      function Refreshing.update(_, p, grad)
        tp.when(grad:isfinite():all(), function() p:copy_(tp.linalg.eigvalsh(grad)) end)
      end
      local weight = tp.nn.Parameter(tp.zeros({ 2, 2 }))
      local optimizer = Refreshing({ weight })
      for _, scale in ipairs({ 3, math.huge }) do
        weight.grad = tp.tensor({ { 2.0, 1 }, { 1, 2 } }) * scale
        optimizer:step()
        assert.close(weight, { { 3, 9 }, { 3, 9 } })
      end
    end)

    it("takes large arguments whose addresses change", function()
      local total = tp.zeros({ 600, 600 })
      local add = tp.compile(function(x, flag) tp.when(flag, function() total:add_(x:matmul(x)) end) end)
      local held = {}
      for i = 1, 7 do
        held[i] = tp.eye(600) * i
        add(held[i], tp.tensor(i % 2))
      end
      assert.close(total, tp.eye(600) * (1 + 9 + 25 + 49))
    end)

    for _, shape in ipairs({ { 2, 2 }, { 300, 300 }, { 9, 8, 8 } }) do
      it("skips factorisations of " .. table.concat(shape, " x ") .. ", which would fail", function()
        local eye = tp.eye(shape[2]):expand(shape)
        local factor, inverse, triangle = eye:clone(), eye:clone(), eye:clone()
        local refresh = tp.compile(function(a, flag)
          tp.when(flag, function()
            factor:copy_(tp.linalg.cholesky(a))
            inverse:copy_(tp.linalg.inv(a))
            triangle:copy_(select(2, tp.linalg.qr(a)):abs())
          end)
        end)
        refresh(eye * 0, tp.tensor(false))
        assert.close(factor + inverse + triangle, eye * 3)
        refresh(eye * 4, tp.tensor(true))
        assert.close(tp.stack({ factor, inverse, triangle }), tp.stack({ eye * 2, eye / 4, eye * 4 }))
        assert.error_matches(function()
          refresh(-eye, tp.tensor(true))
          factor:sum():item()
        end, "positive definite")
      end)
    end
  end)
end)
