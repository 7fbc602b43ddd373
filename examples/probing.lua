-- A probing walk-through: see the kernel that an expression becomes, learn how far it is from the device's limit, try
-- another version, and pin the result. Run it with `taper examples/probing.lua [TRACE.json]`; `taper -i` stays in the
-- REPL afterwards. It uses a GPU if there is one.
local testing = require "taper.testing"
local tp = require "taper"

local on_gpu, has_nvrtc = tp.cuda.is_available(), tp.cuda.version("nvrtc") ~= nil
if on_gpu then tp.set_default_device("cuda") end
local rows, width = on_gpu and 32768 or 256, 1024
local x, gain = tp.randn({ rows, width }), tp.randn({ width })

local function heading(title) print("\n== " .. title) end

local function rms_norm(input, weight)
  return input * (input:square():mean(-1, { keepdim = true }) + 1e-6):rsqrt() * weight
end

heading("1. What it becomes")
local explanation = tp.explain(rms_norm, x, gain, { target = has_nvrtc and not on_gpu and "sm_90" or nil })
print(explanation)
print(("explanation:source() has %d lines"):format(select(2, explanation:source():gsub("\n", ""))))

heading("2. How fast it is, op by op and fused")
local fused = tp.compile(rms_norm)
print(tp.bench(rms_norm, x, gain))
print(tp.bench(fused, x, gain))

heading("3. Another version, in CUDA")
local SOURCE = [[
// One block of 256 threads for each row of 1,024.
extern "C" __global__ void rms_norm(float4 *y, const float4 *x, const float4 *gain, float eps) {
  __shared__ float sums[8];
  const size_t at = (size_t)blockIdx.x * 256 + threadIdx.x;
  const float4 v = x[at], g = gain[threadIdx.x];
  float sum = v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < 8; warp++) sum += sums[warp];
  const float r = rsqrtf(sum / 1024 + eps);
  y[at] = make_float4(v.x * r * g.x, v.y * r * g.y, v.z * r * g.z, v.w * r * g.w);
}]]
local kernel = has_nvrtc and tp.kernel({ name = "rms_norm", source = SOURCE })
print(kernel or "Compiling it needs NVRTC; see taper doctor.")
if kernel and on_gpu then
  local function by_hand() return kernel({ grid = rows, block = 256 }, tp.empty_like(x), x, gain, 1e-6) end
  assert(by_hand():allclose(fused(x, gain), { rtol = 1e-5, atol = 1e-6 }), "the two versions differ")
  print(tp.bench(by_hand))
end

heading("4. Where a training step's time goes")
local model = tp.nn.Sequential(tp.nn.Linear(width, 256), tp.nn.GELU(), tp.nn.Linear(256, width))
local optimizer = tp.optim.AdamW(model:parameters())
local step = tp.compile(function(input)
  local output = model(tp.probe.range("norm", rms_norm, input, gain))
  local loss = tp.probe.range("loss", tp.nn.mse_loss, output, input)
  loss:backward()
  optimizer:step()
  optimizer:zero_grad()
  return loss
end)
print(tp.profile(step, x, { rows = 6, trace = arg[1] }))

heading("5. Pinned")
local inputs = { tp.randn({ 64, width }), gain }
testing.fuses_into(1, rms_norm, inputs)
testing.compiled_equals_eager(rms_norm, inputs)
print("rms_norm is one kernel, and gives what eager code gives")
