local exact = require "spec.backends.cuda.gemm.exact"
local fusing = require "spec.backends.cuda.gemm.fusing"
local testing = require "taper.testing"
local tp = require "taper"

local gemm, nn = tp.gemm, tp.nn
local CONFIGS, coarse, compare = fusing.CONFIGS, fusing.coarse, fusing.compare

-- A user's rotary, in which neighbours turn together.
local function turn_neighbours(x, positions)
  local pairs = x:float():unflatten(-1, { -1, 2 })
  local angles = (positions:unsqueeze(-1) * tp.arange(0, x:size(-1)):div(2):floor():add(1):reciprocal())
  local cos, sin = angles:cos():view({ -1, 1, x:size(-1) / 2, 2 }), angles:sin():view({ -1, 1, x:size(-1) / 2, 2 })
  return (pairs * cos + pairs:flip(-1) * (sin * tp.arange(-1, 2, 2)):exp()):flatten(-2):bfloat16()
end

-- Four query heads, and two each of keys and values, from a of (batch, length, k).
local function projection(turn)
  return function(a, w, bias)
    local size, positions = w:size(1) / 8, tp.arange(0, a:size(2)):unsqueeze(-1)
    local q, k, v = unpack(tp.linear(a, w, bias):unflatten(-1, { 8, size }):split({ 4, 2, 2 }, 3))
    return turn(q, positions), turn(k, positions), v:contiguous()
  end
end

local function operands(length, size, depth)
  return { coarse(3, length, depth), coarse(8 * size, depth), coarse(8 * size) }
end

local function products(fn, inputs)
  local shapes = {}
  for _, step in ipairs(tp.explain(fn, inputs[1], inputs[2], inputs[3], { target = "sm_90" }).steps) do
    if step.flops > 0 then shapes[#shapes + 1] = step.kind .. " " .. step.shape:match("^%S+") end
  end
  return shapes
end

describe("a product whose readers take columns of their own", function()
  before_each(fusing.only_epilogues)
  after_each(fusing.restore)

  describe("planned for sm_90 with no GPU", function()
    local compiles = tp.cuda.version("nvrtc") and it or pending

    compiles("is divided among them, with rotary inside", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local shares = { "kernel 144x256x64", "kernel 144x128x64", "kernel 144x128x64" }
      assert.same(shares, products(projection(nn.rotary), operands(48, 64, 64)))
      assert.same(shares, products(projection(turn_neighbours), operands(48, 64, 64)))
    end)

    compiles("stays whole if one of them cannot ride on it", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local rotary = projection(nn.rotary)
      assert.same({ "call 150x512x64" }, products(rotary, operands(50, 64, 64)))
      assert.same({ "call 144x768x64" }, products(rotary, operands(48, 96, 64)))
      assert.same({ "call 144x2048x64" }, products(rotary, operands(48, 256, 64)))
      local function also_whole(a, w, bias)
        local y = tp.linear(a, w, bias)
        return y, y:narrow(3, 1, 256):relu(), y:narrow(3, 257, 256):exp()
      end
      assert.same({ "call 144x512x64" }, products(also_whole, operands(48, 64, 64)))
    end)

    compiles("stays whole if its shares would compute more than it does", function()
      gemm.set_epilogues(CONFIGS.pingpong)
      local function overlapping(a, w, bias)
        local y = tp.linear(a, w, bias)
        return y:narrow(3, 1, 384):relu(), y:narrow(3, 257, 256):exp()
      end
      assert.same({ "call 144x512x64" }, products(overlapping, operands(48, 64, 64)))
    end)
  end)

  testing.on_device("cuda", function()
    local hopper = tp.cuda.properties().arch == 90 and it or pending
    local depth = exact.RACECHECK and 200 or 2056

    for name, choice in pairs(CONFIGS) do
      hopper(("turns queries and keys (%s)"):format(name), function()
        for _, size in ipairs(choice.tile[2] == 192 and { 64 } or { 64, 128 }) do
          compare(projection(nn.rotary), choice, operands(848, size, depth), 0)
        end
        compare(projection(turn_neighbours), choice, operands(848, 96, depth), 0)
      end)
    end

    hopper("turns queries and keys (relayed)", function()
      compare(fusing.in_fp8(projection(nn.rotary)), fusing.RELAYING, operands(848, 128, depth - 8), 0)
    end)

    hopper("turns each sequence by its own positions", function()
      local function turn(x) return nn.rotary(x, tp.arange(0, 3 * 50):view({ 3, 50, 1 }) % 37) end
      compare(projection(turn), CONFIGS.pingpong, operands(50, 64, 64), 0)
    end)

    hopper("reads its weight before a later write to that", function()
      local function overwriting(a, w, bias)
        local own = w * 2
        local q, k, v = projection(nn.rotary)(a, own, bias)
        own:narrow(2, 1, 32):zero_()
        return q, k, v, own
      end
      compare(overwriting, CONFIGS.pingpong, operands(48, 64, 64), 0)
    end)

    for _, recipe in ipairs({ false, "fp8" }) do
      hopper(("gives an attention layer the same gradients in %s #nosanitize"):format(recipe or "bf16"), function()
        local layer = nn.MultiheadAttention(1024, 8, { kv_heads = 4, rotary = true, causal = true })
        local x, grad = tp.randn({ 5, 2048, 1024 }):bfloat16():requires_grad_(), tp.randn({ 5, 2048, 1024 }):bfloat16()
        local function step()
          local y = tp.amp.autocast({ dtype = "bfloat16", recipe = recipe or nil }, layer, x)
          return y:detach(), unpack(tp.grad(y, { x, layer.qkv.weight }, { grad_outputs = grad }))
        end
        gemm.set_epilogues(false)
        local expected = { tp.compile(step)() }
        gemm.set_epilogues(true)
        local fused = tp.compile(step)
        for i, actual in ipairs({ fused() }) do
          local error = (actual:float() - expected[i]):square():sum() / expected[i]:float():square():sum()
          assert.is_true(error:sqrt():item() < (recipe and 2 ^ -5 or 2 ^ -8), error:sqrt():item())
        end
        local turned = 0
        for _, launch in ipairs(tp.explain(fused).steps) do
          turned = turned + (launch.name:find("^gemm_") and launch.place:find("rotary") and 1 or 0)
        end
        assert.equal(2, turned)
      end)
    end
  end)
end)
