"""Runs PyTorch's layers and optimisers on the tensors of one file, and writes the results to another."""

import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

given = load_file(sys.argv[1])
results = {}
labels = torch.tensor([1, -100, 0, 3, 3, 2, -100, 5])
square = given["vector"].outer(given["vector"]).cos()
lstm = torch.nn.LSTM(6, 3, num_layers=2, bidirectional=True)
gru = torch.nn.GRU(6, 5, num_layers=2, batch_first=True)
for name, module in {"lstm": lstm, "gru": gru}.items():
    module.load_state_dict({key: given[f"{name}.{key}"] for key in module.state_dict()})


def joined(output, state):
    return torch.cat([part.flatten() for part in (output, *state)])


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
    "capped_loss": lambda x: F.cross_entropy(2 * torch.tanh(F.linear(x[:, :, 0].flatten(0, 1), square) / 2), labels),
    "soft_labels": lambda x: F.cross_entropy(x[0].flatten(0, 1), x[1].softmax(-1).flatten(0, 1), label_smoothing=0.1),
    "huber": lambda x: F.huber_loss(x[0], x[1], delta=0.7),
    "binary": lambda x: (
        F.binary_cross_entropy_with_logits(
            30 * x[0], x[1].sigmoid(), given["vector"].abs(), reduction="none", pos_weight=given["vector"].exp()
        )
        / 100
    ),
    "kl_div": lambda x: F.kl_div(x[0].log_softmax(-1), x[1].softmax(-1), reduction="batchmean"),
    "kl_div_of_logs": lambda x: F.kl_div(x[0], x[1], reduction="none", log_target=True),
    "group_norm": lambda x: F.group_norm(x.transpose(1, 3), 3, given["vector"], given["vector"]),
    "normalize": lambda x: F.normalize(x) + F.normalize(x, p=1, dim=-1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x[:1, :, :1]),
    "nearest": lambda x: F.interpolate(F.interpolate(x, scale_factor=1.7), size=(5, 23)),
    "linear": lambda x: F.interpolate(x[0], size=11, mode="linear", align_corners=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=(1.5, 0.6), mode="bilinear"),
    "trilinear": lambda x: F.interpolate(x[None], size=3, mode="trilinear"),
    "lstm": lambda x: joined(*lstm(x[0], (x[1, :, :, :3], x[1, :, :, 3:]))),
    "gru": lambda x: joined(*gru(x[0])),
}
for name, layer in LAYERS.items():
    images = given["images"].clone().requires_grad_()
    output = layer(images)
    output.sin().sum().backward()
    results[name], results[f"{name}.grad"] = output.detach().contiguous(), images.grad.contiguous()

# The quantiles of many draws, which lie within 0.01 of the distribution's.
torch.manual_seed(1)
draws = torch.nn.init.trunc_normal_(torch.empty(1_000_000), 1, 2, -1, 2.5)
results["trunc_normal"] = draws.sort().values[50_000::100_000].contiguous()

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
