-- ResNet-18 (He et al., 2015), from ordinary layers.
local tp = require "taper"

local nn = tp.nn

local Stage = nn.Module:extend("Stage")

function Stage:init(inputs, outputs, kernel, stride)
  self.conv = nn.Conv2d(inputs, outputs, kernel, { stride = stride, padding = (kernel - 1) / 2, bias = false })
  self.norm = nn.BatchNorm2d(outputs)
end

function Stage:forward(x) return self.norm(self.conv(x)) end

local Block = nn.Module:extend("Block")

function Block:init(inputs, outputs)
  self.first, self.second = Stage(inputs, outputs, 3, outputs / inputs), Stage(outputs, outputs, 3, 1)
  self.skip = inputs == outputs and nn.Identity() or Stage(inputs, outputs, 1, 2)
end

function Block:forward(x) return (self.second(self.first(x):relu()) + self.skip(x)):relu() end

local ResNet = nn.Module:extend("ResNet")

ResNet.batch_sizes = { ["18"] = 256 }

function ResNet:init(_)
  self.config = { side = 224, classes = 1000, widths = { 64, 64, 64, 128, 128, 256, 256, 512, 512 } }
  local widths, blocks = self.config.widths, {}
  for i = 2, #widths do
    blocks[i - 1] = Block(widths[i - 1], widths[i])
  end
  self.stem, self.blocks = Stage(3, widths[1], 7, 2), nn.Sequential(blocks)
  self.head = nn.Linear(widths[#widths], self.config.classes, { head = true })
end

function ResNet:forward(images)
  local x = nn.max_pool2d(self.stem(images):relu(), 3, { stride = 2, padding = 1 })
  return self.head(nn.adaptive_avg_pool2d(self.blocks(x), 1):flatten(2))
end

return ResNet
