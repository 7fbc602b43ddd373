local testing = require "taper.testing"
local tp = require "taper"

testing.on_device("cuda", function()
  describe("a weight's gradient under fp8-block", function()
    local recipe = tp.amp.recipe("fp8-block")

    local function gradient(x, weight, upstream)
      local y = tp.amp.autocast({ dtype = "bfloat16", recipe = recipe }, tp.linear, x, weight)
      return tp.grad((y:float() * upstream):sum(), weight)[1]
    end

    ---Magnitudes differ from column to column and down the rows, so that a scale in the wrong place shows.
    local function uneven(rows, columns)
      return (tp.randn({ rows, columns }) * tp.randn({ columns }):exp() * tp.randn({ rows, 1 }):exp()):bfloat16()
    end

    local function rounded(x) return tp.quantize(x:float(), "e4m3", { block = 128, dim = 1 }):double() end

    for _, sizes in ipairs({ { 2048, 128, 128 }, { 1300, 200, 72 }, { 8192, 1536, 1552 }, { 16384, 384, 768 } }) do
      local rows, inputs, outputs = unpack(sizes)
      it(("is the product of the rounded operands, for %d rows of %d to %d"):format(rows, inputs, outputs), function()
        tp.seed(1)
        local x, upstream = uneven(rows, inputs), uneven(rows, outputs)
        local weight = tp.randn({ outputs, inputs }, { requires_grad = true })
        local left, right = rounded(upstream):t(), rounded(x)
        local bound, step = left:abs():matmul(right:abs()), tp.compile(gradient)
        for _, run in ipairs({ gradient, step, step }) do
          local off = (run(x, weight, upstream) - left:matmul(right)):abs() / bound
          assert.is_true(off:amax():item() < 2 ^ -10, off:amax():item()) -- tensor cores keep about 14 bits a step
        end
      end)
    end
  end)
end)
