-- A user's own tensor-core kernel for Hopper, from the parts in kernels/tile/, and its specs.
-- Run them with: make test SPEC=examples/tensor_core_spec.lua
-- luacheck: std +busted
local testing = require "taper.testing"
local tp = require "taper"

local SOURCE = [[
#define TP_MMA_TYPES "k16.f32.bf16.bf16"
#define TP_MMA_MAJORS ", 0, 0"
#include "tile/tma.h"
#include "tile/wgmma.h"

// Copies 64 x 64 elements into rows of 128 bytes, swizzled as wgmma reads them.
__device__ void load_tile(uint4 *to, const uint4 *from, int pitch) {
    for (int i = threadIdx.x; i < 64 * 8; i += 128) to[i ^ i / 8 % 8] = from[i / 8 * pitch + i % 8];
}

// c (m, n) = a (m, k) times the transpose of b (n, k), in bfloat16. Every size is a multiple of 64.
__global__ void product(float *c, const uint4 *a, const uint4 *b, int n, int k) {
    __shared__ __align__(1024) uint4 tiles[2][64 * 8];
    tp_ulong left = mma_descriptor(__cvta_generic_to_shared(tiles[0]), 0);
    tp_ulong right = mma_descriptor(__cvta_generic_to_shared(tiles[1]), 0);
    float sums[32] = {};
    for (int at = 0; at < k; at += 64) {
        load_tile(tiles[0], a + (blockIdx.y * 64L * k + at) / 8, k / 8);
        load_tile(tiles[1], b + (blockIdx.x * 64L * k + at) / 8, k / 8);
        copy_fence();
        __syncthreads();
        mma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++) mma(sums, left + 2 * step, right + 2 * step, 1);
        mma_commit();
        mma_wait<0>();
        mma_pin(sums);
        __syncthreads();
    }
    c += (blockIdx.y * 64L + threadIdx.x / 32 * 16 + lane() / 4) * n + blockIdx.x * 64 + lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 32; i++) c[i / 2 % 2 * 8L * n + i / 4 * 8 + i % 2] = sums[i];
}]]

local function compiled(source) return tp.kernel({ name = "product", source = source, target = "sm_90" }) end

describe("a tensor-core kernel", function()
  local compiles = tp.cuda.version("nvrtc") and it or pending

  compiles("spills nothing, and ptxas has no complaint", function()
    local kernel = compiled(SOURCE)
    assert.equal(0, kernel.spill_bytes)
    assert.not_matches("ptxas", tostring(kernel))
  end)

  compiles("is serialised if it reads its sums before their wait", function()
    local hasty = SOURCE:gsub("mma_commit%(%);", "%0 c[threadIdx.x] = sums[0];")
    assert.matches("ptxas: .*C75", tostring(compiled(hasty)))
  end)

  compiles("issues its four products in a row", function()
    local kernel = compiled(SOURCE)
    local found, sass = pcall(kernel.sass, kernel)
    if not found and sass:find("not found") then return pending("it needs nvdisasm") end
    assert.equal(4, select(2, sass:match("WARPGROUP.ARRIVE(.-)WARPGROUP.DEPBAR"):gsub("HGMMA", "")))
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending

    hopper("multiplies small whole numbers exactly", function()
      local a, b = tp.randint(-4, 5, { 128, 192 }):bfloat16(), tp.randint(-4, 5, { 256, 192 }):bfloat16()
      local kernel = tp.kernel({ name = "product", source = SOURCE })
      local c = kernel({ grid = { 256 / 64, 128 / 64 }, block = 128 }, tp.empty({ 128, 256 }), a, b, 256, 192)
      assert.is_true(c:eq(a:float():matmul(b:float():t())):all():item())
    end)
  end)
end)
