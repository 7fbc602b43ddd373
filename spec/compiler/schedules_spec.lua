-- Each schedule, at sizes that reach its edges, against the plain evaluator on the CPU.
local testing = require "taper.testing"
local tp = require "taper"

local KEEP = { keepdim = true }

local function normalized(x)
  local centered = x - x:sum(-1, KEEP) / x:size(-1)
  return centered * (centered:square():sum(-1, KEEP) / x:size(-1) + 1e-5):rsqrt()
end

local function softmax(x)
  local powers = (x:float() - x:amax(-1, KEEP)):exp()
  return (powers / powers:sum(-1, KEEP)):to(x:dtype())
end

local function lstm_cell(gates, cell)
  local i, f, g, o = unpack(gates:float():chunk(4, -1))
  local next_cell = f:sigmoid() * cell + i:sigmoid() * g:tanh()
  return (o:sigmoid() * next_cell:tanh()):to(cell:dtype()), next_cell:to(cell:dtype())
end

local function each_halved(...)
  local results = {}
  for i, x in ipairs({ ... }) do
    results[i] = x * 0.5
  end
  return unpack(results)
end

-- name, launches on a GPU, function, then the shapes of its arguments for each size
local CASES = {
  {
    "broadcasts",
    1,
    function(x, b, c) return x * b + c end,
    { { 64, 96 }, { 96 }, { 64, 1 } },
    { { 37, 1001 }, { 1001 }, { 37, 1 } },
  },
  {
    "several outputs",
    1,
    function(x, y) return x + y, x:lt(y), x:float() * y end,
    { { 40000 }, { 40000 } },
    { { 9999 }, { 1 } },
  },
  {
    "outputs in the place of inputs",
    nil,
    function(x, y)
      local first, second = x:flip(1):cumsum(2), y:cumsum(2)
      return (first + 1):cumsum(2), (first * second):cumsum(2)
    end,
    { { 9, 1 }, { 9, 1 } },
  },
  { "chunks", 1, lstm_cell, { { 50, 256 }, { 50, 64 } }, { { 33, 28 }, { 33, 7 } } },
  {
    "concatenation",
    1,
    function(x, y) return tp.cat({ x * 2, -y }, 2) end,
    { { 70, 64 }, { 70, 64 } },
    { { 9, 5 }, { 9, 5 } },
  },
  { "misaligned views", 1, function(x) return x:narrow(2, 2, 64) - x:narrow(2, 1, 64, 2):flip(2) end, { { 90, 136 } } },
  {
    "transposed inputs",
    1,
    function(x, y) return x:transpose(-1, -2) + y end,
    { { 192, 320 }, { 320, 192 } },
    { { 131, 77 }, { 77, 131 } },
    { { 3, 40, 72 }, { 3, 72, 40 } },
  },
  {
    "transposed bytes",
    1,
    function(x) return x:transpose(1, 2):contiguous() end,
    { { 256, 384 } },
    { { 100, 36 } },
    dtype = "e4m3",
  },
  {
    "rows",
    1,
    function(x, w) return (normalized(x:float()) * w):to(x:dtype()) end,
    { { 100, 768 }, { 768 } },
    { { 67, 24 }, { 24 } },
    { { 21, 1001 }, { 1001 } },
    { { 9, 5000 }, { 5000 } },
  },
  {
    "a reader of other rows' sums",
    nil,
    function(x)
      local y = x:float() / (x:float():square() + 1)
      return y / (y:sum(-1, KEEP):flip(1):square() + 1), y:softmax(-1)
    end,
    { { 2, 2 } },
  },
  { "long rows", 1, softmax, { { 3, 50304 } }, { { 3, 50257 } }, { { 2, 140000 } }, { { 1, 3000 } } },
  {
    "columns",
    nil,
    function(x) return x:float():sum(1), x:amax(1) end,
    { { 3000, 264 } },
    { { 7, 1000 } },
    { { 5000, 3 } },
  },
  { "a middle dimension", nil, function(x) return x:float():sum(2) end, { { 6, 500, 40 } } },
  { "totals", nil, function(x) return x:float():square():sum(), x:amin(), x * 2 end, { { 300000 } }, { { 77 } } },
  {
    "side outputs of rows",
    nil,
    function(x, g)
      local y = normalized(x:float())
      return y:to(x:dtype()), (y * g):sum(1), g:float():sum(1), y:abs():amax()
    end,
    { { 1500, 768 }, { 1500, 768 } },
    { { 5, 100 }, { 5, 100 } },
    { { 70, 4096 }, { 70, 4096 } },
  },
  {
    "side outputs of tiles",
    nil,
    function(x, y)
      local sum = x:t():float() + y
      return sum, sum:sum(1), sum:amax()
    end,
    { { 200, 900 }, { 900, 200 } },
  },
  {
    "transposed outputs",
    1,
    function(x)
      local y = x:tanh() * x:flip(2)
      return y, y:t():contiguous()
    end,
    { { 192, 320 } },
    { { 131, 77 } },
  },
  {
    "transposed 8-bit copies beside column sums",
    nil,
    function(x, y)
      local codes = (x + y):to("e4m3")
      return codes, codes:t():contiguous(), (x + y):float():sum(1), x:amax()
    end,
    { { 1200, 192 }, { 1200, 192 } },
  },
  { "lists", 1, each_halved, { { 40000 }, { 8 }, { 64, 64 }, { 12000 }, { 16 } } },
}

local function random(shapes, dtype)
  local list = {}
  for i, shape in ipairs(shapes) do
    list[i] = tp.randn(shape, { device = "cpu" }):to(dtype)
  end
  return list
end

local function moved(list, device)
  local copies = {}
  for i, x in ipairs(list) do
    copies[i] = x:to(device)
  end
  return unpack(copies)
end

local TOLERANCES = { float32 = { rtol = 1e-4, atol = 5e-4 }, bfloat16 = { rtol = 2 ^ -7, atol = 1e-6 } }

testing.each_device(function(device)
  for _, case in ipairs(CASES) do
    local name, launches, fn = case[1], case[2], case[3]
    for _, dtype in ipairs(case.dtype and { case.dtype } or { "float32", "bfloat16" }) do
      it(("runs %s in %s"):format(name, dtype), function()
        for size = 4, #case do
          tp.seed(size)
          local inputs, compiled = random(case[size], dtype), tp.compile(fn, { exact = true })
          local expected = { tp.compile(fn, { fuse = false })(unpack(inputs)) }
          for _, run in ipairs({ compiled, fn }) do
            for i, result in ipairs({ run(moved(inputs, device)) }) do
              assert.close(result:cpu(), expected[i], TOLERANCES[result:dtype()] or { rtol = 0, atol = 0 })
            end
          end
          if launches and (device ~= "cpu" or name ~= "lists") then assert.equal(launches, compiled:stats().kernels) end
        end
      end)
    end
  end

  it("gathers and scatters rows, in order when deterministic", function()
    tp.seed(1)
    local table, ids = tp.randn({ 50, 72 }, { device = "cpu" }), tp.randint(0, 50, { 600, 1 }, { device = "cpu" })
    local function fn(rows, index)
      index = index:expand({ 600, 72 })
      return rows:scatter_add(1, index, rows:gather(1, index) * 3)
    end
    local expected = tp.compile(fn, { fuse = false })(table, ids)
    assert.close(tp.compile(fn)(table:to(device), ids:to(device)):cpu(), expected, TOLERANCES.float32)
    tp.deterministic(true)
    finally(function() tp.deterministic(false) end)
    assert.identical(tp.compile(fn, { exact = true })(table:to(device), ids:to(device)):cpu(), expected)
  end)

  it("gathers a few elements from each row, beside a value that the row shares", function()
    local function fn(rows, index) return rows:gather(2, index) + rows:narrow(2, 1, 1) end
    for _, count in ipairs({ 2, 4 }) do
      tp.seed(count)
      local on_cpu = { device = "cpu" }
      local inputs = { tp.randn({ 6000, 7 }, on_cpu), tp.randint(0, 7, { 6000, count }, on_cpu) }
      assert.identical(tp.compile(fn)(moved(inputs, device)):cpu(), tp.compile(fn, { fuse = false })(unpack(inputs)))
    end
  end)

  it("gathers one element from each short row, at a position that a reduction of the row gives", function()
    local function fn(rows, ids) return ids:gather(2, rows:argmax(2, { keepdim = true })) end
    for _, shape in ipairs({ { 1, 4 }, { 3000, 32 } }) do
      tp.seed(shape[2])
      local inputs = { tp.randn(shape, { device = "cpu" }), tp.randint(1, 99, shape, { device = "cpu" }) }
      assert.identical(tp.compile(fn)(moved(inputs, device)):cpu(), tp.compile(fn, { fuse = false })(unpack(inputs)))
    end
  end)

  it("gathers one element from each short row, by an index that the row's sum gives", function()
    local function fn(rows) return rows:gather(2, rows:gt(0):sum(2, KEEP):clamp_max(3)) end
    local rows = tp.randn({ 6000, 4 }, { device = "cpu" })
    assert.identical(tp.compile(fn)(rows:to(device)):cpu(), tp.compile(fn, { fuse = false })(rows))
  end)

  it("draws the CPU's uniform stream, fused or not", function()
    local function draw(on)
      local options = { device = on }
      return tp.rand({ 3, 10001 }, options), tp.rand({ 128, 96 }, options):t() * 2
    end
    tp.seed(5)
    local expected = { tp.compile(draw, { fuse = false })("cpu") }
    for _, run in ipairs({ draw, tp.compile(draw) }) do
      tp.seed(5)
      for i, result in ipairs({ run(device) }) do
        assert.identical(result:cpu(), expected[i])
      end
    end
  end)

  it("takes more tensors than a launch has room for", function()
    local views = {}
    for i = 1, 300 do
      views[i] = tp.full({ 40, 6 }, i):narrow(2, 2, 3)
    end
    local total = tp.compile(function(list)
      local sum = list[1]
      for i = 2, #list do
        sum = sum + list[i]
      end
      return sum
    end)(views)
    assert.identical(total, tp.full({ 40, 3 }, 300 * 301 / 2))
  end)
end)

testing.each_device(function()
  it("keeps a negative int8 out of its neighbours in a vector", function()
    local x = tp.arange(0, 64) % 5 - 2
    assert.close(x:to("int8"):long(), x)
    assert.close(x:to("int8"):flip(1):long(), x:flip(1))
  end)
end)

testing.on_device("cuda", function()
  it("gathers many wide rows slab by slab, also transposed #nosanitize", function()
    local source, rows = tp.randn({ 5000, 768 }):bfloat16(), tp.randint(0, 5000, { 44001 })
    local function plain() return source[rows] * 2 end
    local function both()
      local y = source[rows]:to("e4m3")
      return y, y:t():contiguous()
    end
    for _, fn in ipairs({ plain, both }) do
      local compiled, expected, sources = tp.compile(fn), { fn() }, {}
      for i, actual in ipairs({ compiled() }) do
        assert.is_true(actual:float():equal(expected[i]:float()))
      end
      for i, kernel in ipairs(tp.explain(compiled).kernels) do
        sources[i] = kernel.source
      end
      assert.matches("SLAB", table.concat(sources))
    end
    assert.is_true(plain():narrow(1, 43990, 12):cpu():equal(source:cpu()[rows:narrow(1, 43990, 12):cpu()] * 2))
  end)
end)

testing.each_device(function()
  it("a where between a 16-bit value and a number rounds that number", function()
    for _, dtype in ipairs({ "bfloat16", "float16" }) do
      local x = tp.randn({ 20000 }):to(dtype)
      local function masked() return tp.where(x:gt(0), x, 0.3):float() end
      assert.identical(tp.compile(masked)(), masked())
    end
  end)
end)
