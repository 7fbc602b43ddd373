local support = require "spec.support"
local tp = require "taper"

describe("the example", function()
  it("gpt.lua learns a text", function()
    local output, status = support.taper("examples/gpt.lua", support.file("text", ("abc"):rep(500)), 12)
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match("step 12  loss (%S+)")) < 0.6 * math.log(256))
  end)

  for _, name in ipairs({ "bitnet", "lsq" }) do
    it(name .. ".lua learns to tell points by their largest coordinate", function()
      tp.seed(1)
      local model, x = tp.nn.Sequential(tp.nn.Linear(4, 4)), tp.randn({ 64, 4 })
      local history = tp.train.fit({
        model = model,
        data = tp.data.batches({ x, x:argmax(-1) }, { batch = 64 }),
        optimizer = tp.optim.AdamW(model:parameters(), { lr = 0.1 }),
        precision = ("examples/recipes/%s.lua"):format(name),
        steps = 60,
        quiet = true,
      }).history
      assert.is_true(history[60].loss < 0.4 * math.log(4))
    end)
  end

  it("qlora.lua tunes a saved model", function()
    local folder = support.folder()
    tp.seed(1)
    local model = tp.models.GPT({ vocab = 256, context = 64, layers = 1, width = 64, heads = 2 })
    tp.models.save(folder, model)
    local output, status = support.taper("examples/qlora.lua", folder, support.file("text", ("abc"):rep(500)), 30)
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match(".*loss (%S+)")) < 0.9 * math.log(256), output)
  end)

  it("soap.lua ends below half of AdamW's loss", function()
    local output, status = support.taper("examples/soap.lua", 200)
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match("SOAP +loss (%S+)")) < tonumber(output:match("AdamW +loss (%S+)")) / 2)
  end)

  it("mlp.lua tells apart images whose class is their bright row", function()
    local images, labels, files = "\0\0\8\3\0\0\0\10\0\0\0\28\0\0\0\28", "\0\0\8\1\0\0\0\10", {}
    for class = 0, 9 do
      images = images .. ("\0"):rep(28 * class) .. ("\255"):rep(28) .. ("\0"):rep(28 * (27 - class))
      labels = labels .. string.char(class)
    end
    for _, part in ipairs({ "train", "t10k" }) do
      files[part .. "-images-idx3-ubyte"], files[part .. "-labels-idx1-ubyte"] = images, labels
    end
    assert.matches("test accuracy: 100.00%%", (support.taper("examples/mlp.lua", support.folder(files))))
  end)
end)
