-- Holds the tiled kernels to the composed form in float64. The rounds take seconds each to compile, so they are spread
-- over several spec files, which can run side by side.
local arguments = require "taper.internal.arguments"
local cases = require "spec.nn.attention_cases"
local tp = require "taper"

local compare = {}

function compare.form(name)
  return function(...) return tp.nn.sdpa_kernel(name, tp.nn.scaled_dot_product_attention, ...) end
end

function compare.sizes(changes)
  local n = { batch = 2, heads = 4, key_heads = 2, queries = 300, keys = 300, size = 64, dtype = "bfloat16" }
  return arguments.merged(n, changes)
end

function compare.exact(n, names)
  return cases.results(compare.form("composed"), n, names, { device = "cpu", dtype = "float64" })
end

function compare.on_gpu(form, n, names, compiled)
  return cases.results(compare.form(form), n, names, { device = "cuda", dtype = n.dtype, compiled = compiled })
end

---The distance of each result and gradient in the norm, relative to the wanted one unless that is zero, as the keys'
---gradient is where each query sees one key.
function compare.distances(got, wanted)
  assert(#got == #wanted, "the forms give different numbers of results")
  local distances = {}
  for i, x in ipairs(wanted) do
    local size = x:square():sum():item()
    distances[i] = math.sqrt((got[i] - x):square():sum():item() / (size > 0 and size or 1))
  end
  return distances
end

function compare.errors(form, n, names, compiled)
  return compare.distances(compare.on_gpu(form, n, names, compiled), compare.exact(n, names))
end

---The largest error that cuDNN makes at these sizes, where it takes no option.
function compare.cudnn_error(n)
  local plain = arguments.merged(n, { rounded = false, repeatable = false })
  return math.max(unpack(compare.errors("cudnn", plain, {})))
end

function compare.assert_within(most, errors, names)
  local options = table.concat(names, ", ")
  for i, error in ipairs(errors) do
    assert(error <= most, ("result %d is off by %g, over %g, with %s"):format(i, error, most, options))
  end
end

---Describes `block` where there is a Hopper GPU.
function compare.on_hopper(block)
  local busted = getfenv(block)
  local function if_hopper() return (tp.cuda.properties().arch == 90 and block or busted.pending)("it needs Hopper") end
  require("taper.testing").on_device("cuda", setfenv(if_hopper, busted))
end

---Declares a spec for each seed: random options, at the sizes that it is paired with. Even seeds are compiled.
---@param it function busted's
---@param rounds table<integer, table>
function compare.rounds(it, rounds)
  for _, seed in ipairs(arguments.sorted_keys(rounds)) do
    it(("errs at most twice as much as cuDNN with random options, seed %d #nosanitize"):format(seed), function()
      tp.seed(seed)
      local n = compare.sizes(rounds[seed])
      local names = cases.choose(n)
      compare.assert_within(2 * compare.cudnn_error(n), compare.errors("tiled", n, names, seed % 2 == 0), names)
    end)
  end
end

return compare
