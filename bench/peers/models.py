"""GPT-2 and Llama, with the parameter names of Taper's models, so that both start from the same weights."""

import torch
import torch.nn.functional as F
from linears import LINEARS
from torch import nn


def new_norm(config):
    return (nn.RMSNorm if config.llama else nn.LayerNorm)(config.width, eps=config.eps)


def new_linear(config, fan_in, fan_out):
    return LINEARS[config.precision](fan_in, fan_out, bias=config.bias)


def rotate(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size = config.width // config.heads
        self.widths = [config.width] + 2 * [self.size * (config.kv_heads if config.llama else config.heads)]
        self.qkv = new_linear(config, config.width, sum(self.widths))
        self.out = new_linear(config, config.width, config.width)

    def forward(self, x, turns):
        q, k, v = (part.unflatten(-1, (-1, self.size)) for part in self.qkv(x).split(self.widths, -1))
        if turns:
            q, k = rotate(q, *turns), rotate(k, *turns)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
        return self.out(attended.transpose(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gated = config.llama
        self.norm = new_norm(config)
        self.up = new_linear(config, config.width, config.hidden * (2 if self.gated else 1))
        self.down = new_linear(config, config.hidden, config.width)

    def forward(self, x):
        x = self.up(self.norm(x))
        if not self.gated:
            return self.down(F.gelu(x, approximate="tanh"))
        gate, values = x.chunk(2, -1)
        return self.down(F.silu(gate) * values)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm, self.attention, self.mlp = new_norm(config), Attention(config), MLP(config)

    def forward(self, x, turns):
        x = x + self.attention(self.norm(x), turns)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.llama, self.dtype = config.llama, torch.float32 if config.precision == "fp32" else torch.bfloat16
        self.embed = nn.Embedding(config.vocab, config.width)
        self.blocks = nn.ModuleDict({str(number + 1): Block(config) for number in range(config.layers)})
        self.norm = new_norm(config)
        if self.llama:
            size = config.width // config.heads
            angles = torch.arange(config.context)[:, None, None] / config.rope_base ** (torch.arange(0, size, 2) / size)
            self.register_buffer("cos", angles.cos(), persistent=False)
            self.register_buffer("sin", angles.sin(), persistent=False)
        else:
            self.positions = nn.Embedding(config.context, config.width)

    def forward(self, ids, targets):
        x = (self.embed(ids) if self.llama else self.embed(ids) + self.positions.weight).to(self.dtype)
        for block in self.blocks.values():
            x = block(x, (self.cos, self.sin) if self.llama else None)
        return F.cross_entropy(F.linear(self.norm(x), self.embed.weight).flatten(0, 1), targets.flatten())
