"""Decoders with the settings and parameter names of Taper's models, so that both start from the same weights."""

import torch
import torch.nn.functional as F
from linears import LINEARS
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def new_norm(config, width=None):
    if config.norm == "layer":
        return nn.LayerNorm(config.width, eps=config.eps)
    return nn.RMSNorm(width or config.width, eps=config.eps, elementwise_affine=config.norm == "rms")


def swiglu(x):
    gate, values = x.chunk(2, -1)
    return F.silu(gate) * values


ACTIVATIONS = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "squared_relu": lambda x: F.relu(x).square(),
    "swiglu": swiglu,
}


def new_linear(config, fan_in, fan_out):
    return LINEARS[config.precision](fan_in, fan_out, bias=config.bias)


def rotate(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def block_mask(documents, window):
    def allowed(b, h, q, k):
        return (k <= q) & (q - k < window) & (documents[b, q] == documents[b, k])

    batch, length = documents.shape
    return create_block_mask(allowed, batch, None, length, length, device=documents.device)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size = config.width // config.heads
        self.widths = [config.width] + 2 * [self.size * config.kv_heads]
        self.qkv = new_linear(config, config.width, sum(self.widths))
        self.out = new_linear(config, config.width, config.width)
        self.qk_norm = new_norm(config, self.size) if getattr(config, "qk_norm", None) else None

    def forward(self, x, turns, mask):
        q, k, v = (part.unflatten(-1, (-1, self.size)) for part in self.qkv(x).split(self.widths, -1))
        if self.qk_norm:
            q, k = self.qk_norm(q).to(v.dtype), self.qk_norm(k).to(v.dtype)
        if turns:
            q, k = rotate(q, *turns), rotate(k, *turns)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        if mask is None:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
        else:
            attended = flex_attention(q, k, v, block_mask=mask, enable_gqa=q.shape != k.shape)
        return self.out(attended.transpose(1, 2).reshape(x.shape))


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.activation = ACTIVATIONS[config.activation]
        self.norm = new_norm(config)
        self.up = new_linear(config, config.width, config.hidden * (2 if config.activation == "swiglu" else 1))
        self.down = new_linear(config, config.hidden, config.width)

    def forward(self, x):
        return self.down(self.activation(self.up(self.norm(x))))


class GroupedLinear(nn.Module):
    def __init__(self, groups, fan_in, fan_out):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(groups, fan_out, fan_in))

    def forward(self, x, ends):
        return torch._grouped_mm(x.bfloat16(), self.weight.bfloat16().mT, offs=ends)


class Experts(nn.Module):
    """Gated MLPs through PyTorch's grouped product, with no token dropped."""

    def __init__(self, config):
        super().__init__()
        self.count, self.active = config.experts, config.active
        self.router = nn.Linear(config.width, self.count, bias=False)
        self.up = GroupedLinear(self.count, config.width, 2 * config.expert_hidden)
        self.down = GroupedLinear(self.count, config.expert_hidden, config.width)
        self.register_buffer("balance_bias", torch.zeros(self.count) if config.preset == "skewed" else None)

    def route(self, logits):
        if self.balance_bias is None:
            return logits.topk(self.active, -1)
        chosen = (logits.softmax(-1) + self.balance_bias).topk(self.active, -1).indices
        return logits.gather(-1, chosen), chosen

    def forward(self, x):
        tokens = x.flatten(0, 1)
        top, chosen = self.route(self.router(tokens).float())
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(self.count, device=x.device), right=True).int()
        y = self.down(swiglu(self.up(tokens[order // self.active], ends)), ends)
        y = torch.empty_like(y).index_copy(0, order, y).unflatten(0, chosen.shape)
        return (y * top.softmax(-1)[..., None]).sum(1).bfloat16().view_as(x)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm, self.attention, self.sparse = new_norm(config), Attention(config), hasattr(config, "experts")
        if self.sparse:
            self.experts_norm, self.experts = new_norm(config), Experts(config)
        else:
            self.mlp = MLP(config)

    def forward(self, x, turns, mask):
        x = x + self.attention(self.norm(x), turns, mask)
        return x + (self.experts(self.experts_norm(x).to(x.dtype)) if self.sparse else self.mlp(x))


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.dtype = torch.float32 if config.precision == "fp32" else torch.bfloat16
        self.rotary, self.softcap = hasattr(config, "rope_base"), getattr(config, "softcap", None)
        self.window = getattr(config, "window", None)
        self.embed = nn.Embedding(config.vocab, config.width)
        self.blocks = nn.ModuleDict({str(number + 1): Block(config) for number in range(config.layers)})
        self.norm = new_norm(config)
        self.head = None if config.tied else nn.Linear(config.width, config.vocab, bias=False)
        if self.rotary:
            size = config.width // config.heads
            angles = torch.arange(config.context)[:, None, None] / config.rope_base ** (torch.arange(0, size, 2) / size)
            self.register_buffer("cos", angles.cos(), persistent=False)
            self.register_buffer("sin", angles.sin(), persistent=False)
        else:
            self.positions = nn.Embedding(config.context, config.width)

    def forward(self, ids, targets, documents=None, _positions=None):
        """Rotary attention within a document depends only on distances, so positions need not start again."""
        mask = None if documents is None else block_mask(documents.int(), self.window)
        x = (self.embed(ids) if self.rotary else self.embed(ids) + self.positions.weight).to(self.dtype)
        for block in self.blocks.values():
            x = block(x, (self.cos, self.sin) if self.rotary else None, mask)
        logits = F.linear(self.norm(x), (self.head or self.embed).weight)
        if self.softcap:
            logits = self.softcap * torch.tanh(logits.float() / self.softcap)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
