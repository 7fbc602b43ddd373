-- How weights start and are updated, against PyTorch.
local fs = require "taper.io.fs"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local OPTIMISERS = {
  SGD = { lr = 0.05, momentum = 0.9, nesterov = true, weight_decay = 0.1 },
  Adam = { lr = 0.05, weight_decay = 0.1 },
  AdamW = { lr = 0.05 },
  Muon = { lr = 0.05 },
}

describe("against PyTorch", function()
  local matrix, expected

  lazy_setup(function()
    tp.seed(1)
    local folder = support.folder()
    matrix = tp.randn({ 12, 5 }, { device = "cpu" })
    tp.save(folder .. "/in.safetensors", { matrix = matrix })
    support.python(fs.read("spec/cross/weights.py"), folder .. "/in.safetensors", folder .. "/out.safetensors")
    expected = tp.load(folder .. "/out.safetensors", { device = "cpu" })
  end)

  it("finfo has the same limits", function()
    for _, dtype in ipairs({ "float64", "float32", "bfloat16", "float16" }) do
      local info = tp.finfo(dtype)
      assert.same(expected[dtype]:totable(), { info.bits, info.eps, info.max, info.min, info.tiny })
    end
  end)

  testing.each_device(function(device)
    it("orthogonal_ has the same orthogonal side and gain", function()
      local wide = nn.init.orthogonal_(tp.empty({ 3, 2, 4 }), 2):flatten(2)
      local tall = nn.init.orthogonal_(tp.empty({ 9, 5 }), 2)
      local grams = tp.cat({ wide:matmul(wide:t()):flatten(), tall:t():matmul(tall):flatten() })
      assert.close(grams:cpu(), expected.orthogonal, { atol = 1e-5 })
    end)

    it("trunc_normal_ has the same quantiles", function()
      tp.seed(1)
      local draws = nn.init.trunc_normal_(tp.empty({ 1e6 }), 1, 2, -1, 2.5):cpu():sort()
      assert.close(draws:view({ 10, 1e5 }):select(2, 50001), expected.trunc_normal, { atol = 0.01, rtol = 0 })
    end)

    for name, options in pairs(OPTIMISERS) do
      it(name .. " takes the same ten steps", function()
        local weight = nn.Parameter(matrix:clone():to(device))
        local opt = tp.optim[name]({ weight }, options)
        for _ = 1, 10 do
          opt:zero_grad()
          weight:sin():sum():backward()
          opt:step()
        end
        -- Muon iterates in bfloat16.
        assert.close(weight:cpu(), expected[name], name == "Muon" and { atol = 1e-2 } or nil)
      end)
    end
  end)
end)
