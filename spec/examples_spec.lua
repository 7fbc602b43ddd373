local support = require "spec.support"

describe("the example", function()
  it("gpt.lua learns a text", function()
    local output, status = support.taper("examples/gpt.lua", support.file("text", ("abc"):rep(500)), 12)
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match("step 12  loss (%S+)")) < 0.6 * math.log(256))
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
