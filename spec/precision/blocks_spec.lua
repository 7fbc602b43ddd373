local blocks = require "spec.precision.block_reference"
local reference = require "spec.precision.reference"
local testing = require "taper.testing"
local tp = require "taper"

local inf, nan = math.huge, 0 / 0
local ROWS, COLUMNS = 18, 150 -- ragged for every block

-- Rows of very different sizes with heavy tails, among them zeros, one sign only, and values at ties.
local function sample()
  tp.seed(1)
  local x = tp.randn({ ROWS, COLUMNS }, { device = "cpu" }) ^ 3
  x = x * 2 ^ tp.linspace(-24, 3, ROWS, { device = "cpu" }):unsqueeze(-1)
  x[1]:zero_()
  x[ROWS - 1]:copy_(x[ROWS - 1]:abs())
  x[ROWS]:copy_((tp.arange(0, COLUMNS, { device = "cpu" }) % 49 - 24) / 4)
  return x:totable()
end

local function bytes(per_element, per_block, rows, columns)
  return ROWS * math.ceil(COLUMNS * per_element / 8)
    + math.ceil(ROWS / rows) * math.ceil(math.ceil(COLUMNS / columns) * per_block / 8)
end

-- The format, its options, the reference, the block, and the bytes when packed.
local CASES = {
  { "mxfp8", {}, blocks.mx(blocks.E4M3, "mx"), 1, 32, bytes(8, 8, 1, 32) },
  { "mxfp8", { scale_rule = "power_of_two" }, blocks.mx(blocks.E4M3, "power_of_two"), 1, 32 },
  { "mxfp8", { scale_rule = "even" }, blocks.mx(blocks.E4M3, "even"), 1, 32 },
  { "mxfp6", {}, blocks.mx(blocks.E2M3, "mx"), 1, 32, bytes(6, 8, 1, 32) },
  { "mxfp6", { scale_rule = "power_of_two" }, blocks.mx(blocks.E2M3, "power_of_two"), 1, 32 },
  { "mxfp6", { scale_rule = "even" }, blocks.mx(blocks.E2M3, "even"), 1, 32 },
  { "mxfp4", {}, blocks.mx(blocks.E2M1, "mx"), 1, 32, bytes(4, 8, 1, 32) },
  { "mxfp4", { scale_rule = "power_of_two" }, blocks.mx(blocks.E2M1, "power_of_two"), 1, 32 },
  { "mxfp4", { scale_rule = "even" }, blocks.mx(blocks.E2M1, "even"), 1, 32 },
  { "nvfp4", {}, blocks.nvfp4(), 1, 16, bytes(4, 8, 1, 16) + 4 },
  { "nvfp4", { block = { 16, 16 } }, blocks.nvfp4(), 16, 16, bytes(4, 8, 16, 16) + 4 },
  { "nvfp4", { four_over_six = true }, blocks.nvfp4(true), 1, 16 },
  { "nvfp4", { four_over_six = true, block = { 16, 16 } }, blocks.nvfp4(true), 16, 16 },
  { "hif4", {}, blocks.hif4, 1, 64, bytes(4, 32, 1, 64) },
  { "e4m3", { block = 128, scale_rule = "deepseek" }, blocks.deepseek(), 1, 128 },
  { "e4m3", { block = { 16, 128 }, scale_rule = "deepseek", scale_format = "ue8m0" }, blocks.deepseek(true), 16, 128 },
  { "int8", {}, blocks.integer(8), ROWS, COLUMNS },
  { "int8", { block = "row", zero_point = true }, blocks.integer(8, true), 1, COLUMNS },
  { "int4", { block = 32 }, blocks.integer(4), 1, 32 },
  { "int4", { block = 32, zero_point = true }, blocks.integer(4, true), 1, 32, bytes(4, 36, 1, 32) },
  { "nf4", {}, blocks.nf4, 1, 64, bytes(4, 32, 1, 64) },
}

local function with(options, key, value)
  local copy = { [key] = value }
  for name, own in pairs(options) do
    copy[name] = own
  end
  return copy
end

testing.each_device(function()
  for index, case in ipairs(CASES) do
    local format, options, rule, rows, columns, size = unpack(case)
    it(("case %d, %s in %d x %d, follows the published arithmetic"):format(index, format, rows, columns), function()
      local values = sample()
      local x, expected = tp.tensor(values), tp.tensor(blocks.apply(rule, values, rows, columns))
      assert.identical(tp.quantize(x, format, options), expected)
      if not size then return end
      local down_columns = tp.compile(function(t) return tp.quantize(t, format, with(options, "dim", 1)) end)
      assert.identical(down_columns(x:t():contiguous()), expected:t())
      local packed = tp.pack(x, format, options)
      assert.identical(packed:dequantize(), expected)
      assert.equal(size, packed:nbytes())
    end)
  end

  it("runs blocks along a middle dimension, and keeps a narrow dtype", function()
    local x = tp.tensor(sample()):bfloat16()
    local expected = tp.tensor(blocks.apply(blocks.mx(blocks.E2M1, "mx"), x:totable(), 1, 32)):bfloat16()
    local function arranged(t) return t:view({ 3, 6, COLUMNS }):transpose(2, 3):contiguous() end
    assert.identical(tp.quantize(arranged(x), "mxfp4", { dim = 2 }), arranged(expected))
  end)

  it("keeps every element times a scale from 2^-127 to 2^127", function()
    local least = 2 ^ -127
    for format, heads in pairs({
      mxfp4 = { { 4 * least, 1.5 * least, -0.5 * least }, { 6 * 2 ^ 125, -0.5 * 2 ^ 125, 0 }, { 0, 0, 0 } },
      mxfp8 = {
        { 256 * least, 2 ^ -9 * least, -3 * 2 ^ -9 * least },
        { least, 2 ^ -9 * least, 0 },
        { 448 * 2 ^ 119, -2 ^ -9 * 2 ^ 119, 0 },
        { 0, 0, 0 },
      },
    }) do
      local x = tp.zeros({ ROWS, COLUMNS })
      x:narrow(1, 1, #heads):narrow(2, 1, 3):copy_(tp.tensor(heads))
      assert.identical(tp.quantize(x, format), x)
      assert.identical(tp.pack(x, format):dequantize(), x)
    end
  end)

  for format, options in pairs({ mxfp8 = {}, mxfp4 = {}, nvfp4 = {}, hif4 = {}, nf4 = {}, int4 = { block = 32 } }) do
    it("makes NaN of a block that is not finite, and raises the overflow status, in " .. format, function()
      local clean = tp.tensor(sample())
      reference.overflowed()
      local expected = tp.quantize(clean, format, options)
      assert.is_false(reference.overflowed())
      local length = options.block or tp.format(format).block[2]
      local spoiled = format == "nvfp4" and expected or expected[5]:narrow(1, 1, length)
      spoiled:fill_(nan)
      for _, bad in ipairs({ nan, inf, -inf }) do
        local x = clean:clone()
        x[5][2] = bad
        assert.identical(tp.quantize(x, format, options), expected)
        assert.is_true(reference.overflowed())
        assert.identical(tp.pack(x, format, options):dequantize(), expected)
      end
    end)
  end

  it("gives a format in a user's terms the bits of the built-in one", function()
    local x = tp.tensor(sample())
    local e2m1 = { exponent = 2, mantissa = 1, specials = "none" }
    local own = tp.format(with(with(with(e2m1, "block", 16), "scale_format", "e4m3"), "tensor_scale", true))
    assert.identical(tp.quantize(x, own), tp.quantize(x, "nvfp4"))
    local function quantize(block)
      local scale = block:abs():amax(-1, { keepdim = true }) / 7.5
      scale = tp.where(scale:eq(0), 2 ^ -23, scale)
      return ((block / scale):round():clamp(-8, 7) + 0) * scale
    end
    local by_function = tp.format({ block = 32, quantize = quantize })
    assert.identical(tp.quantize(x, by_function), tp.quantize(x, "int4", { block = 32 }))
  end)

  it("transforms runs by Hadamard's matrix along any dimension, padding the last", function()
    local signs, rows = { 1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1 }, {}
    tp.seed(1)
    local x = tp.randint(-99, 99, { 3, 40 }):float() -- whole numbers, so the order of the sums does not matter
    for i, row in ipairs(x:totable()) do
      rows[i] = blocks.hadamard(row, signs)
    end
    assert.close(tp.hadamard(x, { signs = signs }), rows, { rtol = 0 })
    local down = tp.compile(function(t) return tp.hadamard(t, { size = 16, signs = tp.tensor(signs), dim = 1 }) end)
    assert.close(down(x:t():contiguous()):t(), rows, { rtol = 0 })
    local long = tp.randn({ 2, 1024 })
    assert.close(tp.hadamard(tp.hadamard(long)), long)
    assert.gradients_match(function(t) return tp.hadamard(t, { size = 4 }) end, { tp.randn({ 2, 6 }) })
  end)

  for _, run in ipairs({ 2, 8, 64, 256 }) do
    it(("reduces runs of %d as the host does"):format(run), function()
      tp.seed(1)
      local x, expected = tp.randint(-99, 99, { 11, run }):float(), {}
      for i, row in ipairs(x:totable()) do
        local sum, span = 0, math.max(unpack(row)) - math.min(unpack(row))
        for _, value in ipairs(row) do
          sum = sum + value
        end
        expected[i] = {}
        for j, value in ipairs(row) do
          expected[i][j] = value * span + sum
        end
      end
      local keep = { keepdim = true }
      local fused = tp.compile(function(t) return t * (t:amax(2, keep) - t:amin(2, keep)) + t:sum(2, keep) end)
      assert.close(fused(x), expected, { rtol = 0 })
    end)
  end

  it("spends no more on a block that is longer than the axis", function()
    local x = tp.tensor(sample())
    local expected = tp.quantize(x, "int4", { block = "row" })
    local before = tp.memory(x:device()).peak
    assert.identical(tp.quantize(x, "int4", { block = 2 ^ 30 }), expected)
    assert.is_true(tp.memory(x:device()).peak - before < 2 ^ 20)
  end)

  it("gives a gradient to a scale that requires one", function()
    local x, scale = tp.tensor({ 0.3, -1.2, 9 }):requires_grad_(), tp.tensor(2):requires_grad_()
    tp.quantize(x, "int4", { scale = scale }):sum():backward()
    assert.close(x.grad, { 1, 1, 1 })
    assert.close(scale.grad, ((0.3 - 0.5) + (-1.2 + 1) - 3.5) / 2) -- (x - y) / scale, and -y / scale where it clips
  end)

  it("takes tensors with no elements, and with no dimensions", function()
    assert.same({ 0, 40 }, tp.quantize(tp.zeros({ 0, 40 }), "nvfp4"):shape())
    assert.same({ 3, 0 }, tp.pack(tp.zeros({ 3, 0 }), "mxfp4"):dequantize():shape())
    assert.identical(tp.pack(tp.tensor(5), "mxfp4"):dequantize(), tp.tensor(4))
  end)
end)

it("says what is wrong with a block format's options", function()
  local function refuses(message, format, options)
    assert.error_matches(function() tp.quantize(tp.ones({ 4, 4 }), format, options) end, message)
  end
  refuses("a block is a positive length", "mxfp4", { block = 0 })
  refuses("zero_point needs an integer format", "mxfp4", { zero_point = true })
  refuses("four_over_six needs a scale_format", "mxfp4", { four_over_six = true })
  refuses("cannot be a scale format", "nvfp4", { scale_format = "mxfp8" })
  refuses("dimension", "nvfp4", { dim = 3 })
  refuses("must return a tensor of shape", tp.format({ block = 2, quantize = function(x) return x:sum(-1) end }))
  assert.error_matches(function() tp.hadamard(tp.ones({ 12 })) end, "must be a power of two, not 12")
end)
