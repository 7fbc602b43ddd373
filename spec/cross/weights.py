"""Runs PyTorch's initialisers, finfo and optimisers on the tensors of one file, and writes the results to another."""

import sys

import torch
from safetensors.torch import load_file, save_file

given = load_file(sys.argv[1])
results = {}

# The quantiles of many draws, which lie within 0.01 of the distribution's.
torch.manual_seed(1)
draws = torch.nn.init.trunc_normal_(torch.empty(1_000_000), 1, 2, -1, 2.5)
results["trunc_normal"] = draws.sort().values[50_000::100_000].contiguous()

wide, tall = (torch.nn.init.orthogonal_(torch.empty(shape), 2).flatten(1) for shape in ((3, 2, 4), (9, 5)))
results["orthogonal"] = torch.cat([(wide @ wide.T).flatten(), (tall.T @ tall).flatten()])

for name in ("float64", "float32", "bfloat16", "float16"):
    info = torch.finfo(getattr(torch, name))
    results[name] = torch.tensor([info.bits, info.eps, info.max, info.min, info.tiny], dtype=torch.float64)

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
