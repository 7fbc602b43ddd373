local testing = require "taper.testing"
local tp = require "taper"

describe("making and reading tensors", function()
  testing.each_device(function(device)
    it("goes from tables and back", function()
      assert.same({ { 1, 2 }, { 3, 4.5 } }, tp.tensor({ { 1, 2 }, { 3, 4.5 } }):totable())
      assert.same({ true, false }, tp.tensor({ true, false }):totable())
      assert.same({ {}, {} }, tp.tensor({ {}, {} }):totable())
      assert.equal(3, tp.tensor(3):item())
      assert.equal(false, tp.tensor({ false }):item())
    end)

    it("answers questions about layout", function()
      local x = tp.empty({ 2, 3, 4 }, { dtype = "bf16" })
      local y = x:transpose(1, 3)[2]
      assert.same({ { 3, 2 }, { 4, 12 }, 4 }, { y:shape(), y:stride(), y:stride(1) })
      assert.same({ 1, 2, 6, 3 }, { y:storage_offset(), y:dim(), y:numel(), #y })
      assert.same({ "bfloat16", "bfloat16", 2, 2 }, { y:dtype(), y:stored_dtype(), y:element_size(), y:size(-1) })
      assert.same({ true, false, true }, { x:is_contiguous(), y:is_contiguous(), y:is_floating_point() })
      assert.same({ false, true }, { y:overlaps(), y:expand({ 2, 3, 2 }):overlaps() })
      assert.equal(x:storage_id(), y:storage_id())
      assert.not_equal(x:storage_id(), x:clone():storage_id())
      assert.same({ true, false }, { tp.is_tensor(x), tp.is_tensor(1LL) })
    end)

    it("keeps every dtype's bytes, and reads a view in row-major order", function()
      for dtype in ("float64 float32 float16 bfloat16 int64 int32 uint8 e4m3 e5m2"):gmatch("%S+") do
        local x = tp.tensor({ { 1, 2 }, { 3, 4 } }, { dtype = dtype })
        assert.same({ 1, 3, 2, 4 }, tp.frombytes(x:t():tobytes(), dtype):totable())
      end
      assert.equal("\128\63", tp.ones({}, { dtype = "bfloat16" }):tobytes())
      assert.equal(0x3F800000, tp.ones({}):view("int32"):item())
    end)

    it("reads a NaN with any payload as a number", function()
      for _, dtype in ipairs({ "float64", "float32", "bfloat16" }) do
        local nan = tp.frombytes(("\255"):rep(8), dtype)[1]
        assert.same({ "nan", "nan" }, { tostring(nan:item()), tostring(nan:item_async():get()) })
      end
    end)

    it("rounds a double to a narrow float once", function()
      local just_above_a_tie = 1 + 2 ^ -8 + 2 ^ -40
      assert.equal(1 + 2 ^ -7, tp.tensor(just_above_a_tie, { dtype = "bfloat16" }):item())
      assert.equal(1 + 2 ^ -7, tp.tensor(just_above_a_tie, { dtype = "float64" }):bfloat16():item())
    end)

    it("reads without waiting", function()
      local pending = (tp.ones({ 5 }):sum() * 2):item_async()
      assert.equal(10, pending:get())
      assert.is_true(pending:ready())
    end)

    it("promotes as PyTorch does", function()
      local function of(dtype, shape) return tp.ones(shape or { 2 }, { dtype = dtype }) end
      for wanted, y in pairs({
        float32 = of("float16") + of("bfloat16"),
        float16 = of("float16") * of("float64", {}),
        bfloat16 = of("int64") + of("bfloat16"),
        float64 = of("int32") + of("float64", {}),
        int32 = of("uint8") + of("int32"),
        uint8 = of("uint8") + 3,
        int64 = of("bool") + 1,
        bool = of("bool"):where(true, of("bool")),
      }) do
        assert.equal(wanted, y:dtype())
      end
      assert.equal("float32", (of("int64") * 0.5):dtype())
      assert.equal("int64", of("uint8"):sum():dtype())
    end)

    it("compares whole tensors", function()
      local x = tp.tensor({ 1, 0 / 0 })
      assert.same({ true, false, false }, { x[1]:equal(x[1]), x:equal(x), x[1]:equal(x[{ { 1 } }]) })
      assert.same({ false, true }, { x:allclose(x), x:allclose(x + 1e-6, { equal_nan = true }) })
    end)

    it("moves to the CPU and back with its gradient", function()
      local x = tp.ones({ 2, 3 }, { requires_grad = true })
      local y = (x:t():cpu() * 3):to(device)
      y:sum():backward()
      assert.close(x.grad, tp.full({ 2, 3 }, 3))
      assert.equal(x:device(), x.grad:device())
    end)
  end)

  testing.on_device("cuda", function()
    it("refuses to mix devices, except in copy_", function()
      local host = tp.ones({ 2 }, { device = "cpu" })
      assert.error_matches(function() return host + host:cuda() end, "different devices, cpu and cuda:0")
      assert.close(tp.zeros({ 3, 2 }):copy_(host), tp.ones({ 3, 2 }))
    end)
  end)
end)
