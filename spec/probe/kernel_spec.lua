local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local AXPY = [[
extern "C" __global__ void axpy(float *y, const float *__restrict__ x, float a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}]]
local ONE_BLOCK = { grid = 1, block = 64 }

local function axpy(backward) return tp.kernel({ name = "axpy", source = AXPY, backward = backward }) end
local function refuses(message, ...) assert.matches(message, select(2, pcall(...)), 1, true) end

local has_nvrtc, why = pcall(axpy)
if not has_nvrtc and why:find("NVRTC was not found") then return pending("tp.kernel: " .. why) end

describe("tp.kernel", function()
  it("learns the signature from the compiler, through macros, typedefs and mangling", function()
    local kernel = tp.kernel({ name = "mixed", options = { "-DCOUNT=unsigned" }, source = [[
      #include <cuda_bf16.h>
      typedef const double *Input;
      __global__ void __launch_bounds__(128)
      mixed(Input a, /* int no, */ __nv_bfloat16 *b, float4 c[], COUNT n, bool f) {
        __shared__ float tile[256];
        tile[threadIdx.x] = a[n];
        __syncthreads();
        b[threadIdx.x] = tile[n] + c[f].x;
      }]] })
    assert.equal("mixed(const double *, __nv_bfloat16 *, <16-byte type> *, unsigned, bool)", kernel:signature())
    assert.equal(1024, kernel.shared_bytes)
    assert.is_true(kernel.registers > 0)
    assert.matches(".entry _Z5mixed", kernel.ptx)
  end)

  it("passes on every option, or says that there are too many", function()
    local function with_options(count)
      local options = {}
      for i = 1, count - 1 do
        options[i] = "-DUNUSED_" .. i
      end
      options[count] = "-DLAST=double"
      return tp.kernel({ name = "last", source = "__global__ void last(LAST x) {}", options = options })
    end
    assert.equal("last(double)", with_options(200):signature())
    refuses("more than 256 options", with_options, 300)
  end)

  it("compiles for a named target", function()
    assert.matches("%.target sm_80", tp.kernel({ name = "axpy", source = AXPY, target = "sm_80" }).ptx)
    refuses('such as "sm_90"', tp.kernel, { name = "axpy", source = AXPY, target = "hopper" })
  end)

  it("gives the compiler's log for bad source, and the REPL goes on", function()
    local input = support.file("input", 'tp.kernel({name = "k", source = "\\n__global__ void k() { oops; }"})\n6 * 7')
    local output = support.run(support.quote(support.command) .. " <" .. support.quote(input))
    assert.matches('%(2%): error: identifier "oops" is undefined.*\n42\n$', output)
  end)

  it("refuses a name that is absent or no identifier, and a struct by value", function()
    refuses("no __global__ function named other", tp.kernel, { name = "other", source = AXPY })
    refuses("C identifier", tp.kernel, { name = "axpy\n#error", source = AXPY })
    refuses("parameter 1 of k is neither", tp.kernel, { name = "k", source = "__global__ void k(int2 at) {}" })
  end)

  it("checks the launch and each argument", function()
    local x, kernel = tp.ones({ 4 }, { device = "cpu" }), axpy()
    refuses("first argument is the launch", kernel, x, x, 1, 4)
    refuses("grid must be a number", kernel, { block = 1 }, x, x, 1, 4)
    refuses("1 to 1024 threads", kernel, { grid = 1, block = { 64, 32 } }, x, x, 1, 4)
    refuses("axpy(float *, const float *, float, int) takes 4 arguments", kernel, ONE_BLOCK, x, x, 1)
    refuses("argument 2 (const float *) must be a tensor, not nil", kernel, ONE_BLOCK, x, nil, 1, 4)
    refuses("argument 2 (const float *) must be a tensor, not a number", kernel, ONE_BLOCK, x, 1, 1, 4)
    refuses("argument 1 (float *) cannot point at a tensor of float64", kernel, ONE_BLOCK, x:double(), x, 1, 4)
    refuses("argument 3 (float) must be a number", kernel, ONE_BLOCK, x, x, x, 4)
    refuses("argument 4 (int) must be a whole number", kernel, ONE_BLOCK, x, x, 1, 2.5)
    refuses("to 2147483647, not 2147483648", kernel, ONE_BLOCK, x, x, 1, 2 ^ 31)
    refuses("has no backward", kernel, ONE_BLOCK, x, x:clone():requires_grad_(), 1, 4)
    refuses("needs tensors on a GPU", kernel, ONE_BLOCK, x, x, 1, 4)
  end)

  testing.on_device("cuda", function()
    for mode, wrap in pairs({ eager = function(fn) return fn end, fused = function(fn)
      return function(...) return tp.fuse(fn, ...) end
    end, compiled = tp.compile }) do
      it("converts numbers by the signature, " .. mode, function()
        local kernel = tp.kernel({ name = "store", source = [[
          #include <cuda_fp16.h>
          __global__ void store(double *out, float a, double b, short c, long long d, bool e, __half f) {
            out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = (float)f;
          }]] })
        local out = wrap(function()
          return kernel({ grid = 1, block = 1 }, tp.empty({ 6 }, { dtype = "float64" }), 5, 0.1, -3, 2 ^ 40, true, 1.5)
        end)()
        assert.same({ 5, 0.1, -3, 2 ^ 40, 1, 1.5 }, out:totable())
      end)

      it("reads and writes transposed and overlapping views, " .. mode, function()
        local x, y = tp.tensor({ { 1, 2 }, { 3, 4 } }), tp.zeros({ 2, 2 })
        local step = wrap(function()
          axpy()(ONE_BLOCK, y, x:t(), 1, 4)
          axpy()(ONE_BLOCK, y:t(), x, 10, 4)
          axpy()(ONE_BLOCK, x:view({ 4 }):narrow(1, 2, 3), x, 1, 3)
        end)
        step()
        assert.same({ { 11, 33 }, { 22, 44 } }, y:totable())
        assert.same({ { 1, 3 }, { 5, 7 } }, x:totable())
        step()
        assert.same({ { 1, 4 }, { 8, 12 } }, x:totable())
      end)

      it("leaves a tensor that it was cloned from alone, " .. mode, function()
        local x = tp.ones({ 4 })
        local y = wrap(function() return axpy()(ONE_BLOCK, x:clone(), x, 2, 4) + x end)()
        assert.same({ { 4, 4, 4, 4 }, { 1, 1, 1, 1 } }, { y:totable(), x:totable() })
      end)

      it("obeys tp.when, " .. mode, function()
        local x, y = tp.ones({ 1 }), tp.zeros({ 1 })
        local step = wrap(function(flag) tp.when(flag, axpy(), ONE_BLOCK, y, x, 1, 1) end)
        for _, flag in ipairs({ true, false, true }) do
          step(tp.tensor(flag))
        end
        assert.equal(2, y:item())
      end)

      it("has a gradient, " .. mode, function()
        local kernel = axpy(function(grad, _, _, a) return grad, grad * a end)
        local x, start = tp.tensor({ 1, 2 }, { requires_grad = true }), tp.tensor({ 10, 20 }, { requires_grad = true })
        wrap(function() kernel(ONE_BLOCK, start * 1, x, 3, 2):square():sum():backward() end)()
        assert.same({ { 26, 52 }, { 78, 156 } }, { start.grad:totable(), x.grad:totable() })
      end)
    end

    it("counts as a write to a tensor that backward needs", function()
      local x, scale = tp.ones({ 2 }, { requires_grad = true }), tp.ones({ 2 })
      local loss = (x * scale):sum()
      axpy()(ONE_BLOCK, scale, tp.ones({ 2 }), 1, 2)
      assert.matches("changed", select(2, pcall(loss.backward, loss)))
    end)

    it("takes three-dimensional launches and much shared memory, and checks alignment", function()
      local kernel = tp.kernel({ name = "count", source = [[
        __global__ void count(int4 *total) {
          extern __shared__ int room[];
          room[20000] = 1;
          atomicAdd(&total->x, room[20000]);
        }]] })
      local total = tp.zeros({ 8 }, { dtype = "int32" })
      local launch = { grid = { 2, 3, 4 }, block = { 5, 6 }, shared = 90000 }
      assert.equal(720, kernel(launch, total)[1]:item())
      refuses("aligned to 16 bytes", kernel, launch, total:narrow(1, 2, 4))
      refuses("dynamic shared memory", kernel, { grid = 1, block = 1, shared = 2 ^ 20 }, total)
    end)

    it("runs a kernel that only prints, also compiled #nosanitize", function()
      local output = support.taper("-e", [[
        local k = tp.kernel({name = "say", source = '__global__ void say(int n) { printf("%d\\n", n); }'})
        k({grid = 1, block = 1}, 1)
        tp.compile(function() k({grid = 1, block = 1}, 2) end)()
        tp.synchronize("cuda")]])
      assert.equal("1\n2\n", output)
    end)

    it("explains an illegal address #nosanitize", function()
      local output, status = support.taper("-e", [[
        local k = tp.kernel({name = "stray", source = "__global__ void stray(float *x) { x[1LL << 40] = 1; }"})
        k({grid = 1, block = 1}, tp.ones({1}, {device = "cuda"}))]])
      assert.matches("stray failed on the GPU.*illegal.*can no longer use the GPU", output)
      assert.equal(1, status)
    end)
  end)
end)
