"""Trains the tiny GPT in PyTorch from given weights and batches, and prints each step's loss.

usage: training.py FILE.safetensors DEVICE float32|bfloat16
"""

import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

LAYERS, HEADS = 4, 4


def logits_of(weights, ids):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = F.embedding(ids, weights["embed.weight"]) + weights["positions.weight"]
    for block in (f"blocks.{i + 1}" for i in range(LAYERS)):
        qkv = linear(f"{block}.attention.qkv", norm(f"{block}.norm", x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{block}.attention.out", attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(linear(f"{block}.mlp.up", norm(f"{block}.mlp.norm", x)), approximate="tanh")
        x = x + linear(f"{block}.mlp.down", hidden)
    return F.linear(norm("norm", x), weights["embed.weight"])


def main(path, device, dtype):
    weights = load_file(path, device=device)
    batches = weights.pop("batches")
    parameters = [weight.requires_grad_() for weight in weights.values()]
    optimizer = torch.optim.AdamW(parameters, lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1)
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = F.cross_entropy(logits_of(weights, batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item())


main(*sys.argv[1:])
