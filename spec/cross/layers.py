"""Runs PyTorch's layers and optimisers on the tensors of one file, and writes the results to another."""

import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

given = load_file(sys.argv[1])
results = {}
labels = torch.tensor([1, -100, 0, 3, 3, 2, -100, 5])

LAYERS = {
    "conv": lambda x: F.conv2d(x, given["kernel"], given["vector"], (2, 1), (1, 2), (1, 2), 2),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, (2, 3), 1, 1),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "batch_norm": torch.nn.BatchNorm2d(4),
    "layer_norm": lambda x: F.layer_norm(x, (6,), given["vector"], given["vector"]),
    "rms_norm": lambda x: F.rms_norm(x, (6,), given["vector"], 1e-5),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "cross_entropy": lambda x: F.cross_entropy(x[:, :, 0].flatten(0, 1), labels, label_smoothing=0.1),
}
for name, layer in LAYERS.items():
    images = given["images"].clone().requires_grad_()
    output = layer(images)
    output.sin().sum().backward()
    results[name], results[f"{name}.grad"] = output.detach().contiguous(), images.grad

OPTIMISERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"weight_decay": 0.1},
    "AdamW": {},
    "Muon": {},
}
for name, options in OPTIMISERS.items():
    weight = given["matrix"].clone().requires_grad_()
    optimiser = getattr(torch.optim, name)([weight], lr=0.05, **options)
    for _ in range(10):
        optimiser.zero_grad()
        weight.sin().sum().backward()
        optimiser.step()
    results[name] = weight.detach()

save_file(results, sys.argv[2])
