"""ResNet-18, with the parameter names of ../resnet.lua."""

from itertools import pairwise

import torch.nn.functional as F
from torch import nn


class Stage(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = Stage(inputs, outputs, 3, outputs // inputs), Stage(outputs, outputs, 3, 1)
        self.skip = nn.Identity() if inputs == outputs else Stage(inputs, outputs, 1, 2)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class ResNet(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.stem = Stage(3, config.widths[0], 7, 2)
        self.blocks = nn.ModuleDict({str(i + 1): Block(*pair) for i, pair in enumerate(pairwise(config.widths))})
        self.head = nn.Linear(config.widths[-1], config.classes)

    def forward(self, images, labels):
        x = F.max_pool2d(self.stem(images).relu(), 3, 2, 1)
        for block in self.blocks.values():
            x = block(x)
        return F.cross_entropy(self.head(x.mean((2, 3))), labels)
