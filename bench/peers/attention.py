"""Attention, forward and backward: FlexAttention, or cuDNN where it is plain. The cases are ../attention.lua's."""

import re

import torch
import torch.nn.functional as F
from common import median_ms
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

TOKENS, WIDTH = 16384, 2048
WITH_PEER = re.compile(r"attention_(causal|window|documents|prefix|alibi|softcap)_\d+_\d+k")


def functions_for(variant, batch, heads, length):
    """The mask and the score."""
    documents = (torch.arange(batch * length, device="cuda") // 600).int().view(batch, length)
    prefix = (torch.arange(batch, device="cuda") * 37 + length // 4).int()
    slopes = (torch.arange(1, heads + 1, device="cuda") * (-8 / heads)).exp2()
    masks = {
        "window": lambda b, h, q, k: (k <= q) & (q - k < 512),
        "documents": lambda b, h, q, k: (k <= q) & (documents[b, q] == documents[b, k]),
        "prefix": lambda b, h, q, k: (k < prefix[b]) | (k <= q),
    }
    scores = {
        "alibi": lambda s, b, h, q, k: s - slopes[h] * (q - k),
        "softcap": lambda s, b, h, q, k: (s * (1 / 50)).tanh() * 50,
    }
    return masks.get(variant, lambda b, h, q, k: k <= q), scores.get(variant)


def by_cudnn(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def by_flex(variant, batch, heads, length):
    """Its block mask is made once, outside the timing."""
    mask, score = functions_for(variant, batch, heads, length)
    blocks, compiled = (
        create_block_mask(mask, batch, None, length, length),
        torch.compile(flex_attention, dynamic=False),
    )
    return lambda q, k, v: compiled(q, k, v, score, blocks)


def parse(name):
    """Its variant, and the batch, heads, length and size."""
    _, variant, size, length = name.split("_")
    size, length = int(size), 1024 * int(length[:-1])
    return variant, TOKENS // length, WIDTH // size, length, size


def step_for(name, attend):
    _, batch, heads, length, size = parse(name)
    shape = (batch, length, heads, size)
    *operands, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(4))
    operands = [x.requires_grad_() for x in operands]
    return lambda: torch.autograd.grad(attend(*operands), operands, grad)


def run(job, ready):
    """Gives the milliseconds of each case that PyTorch has, by mode."""
    torch._dynamo.config.recompile_limit = len(job["names"]) + 1
    forms = {}
    for name in filter(WITH_PEER.fullmatch, job["names"]):
        forms[name] = ("cudnn", by_cudnn) if "causal" in name else ("flex", by_flex(*parse(name)[:4]))
        step_for(name, forms[name][1])()
        torch.cuda.empty_cache()
    ready()
    return {"ms": {name: {mode: median_ms(step_for(name, attend))} for name, (mode, attend) in forms.items()}}
