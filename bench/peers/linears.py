"""Linear layers in FP8 (with current scales for each tensor, as torchao's default), and in emulated HiF8 and MXFP4."""

import torch
import torch.nn.functional as F
from common import round_hif8
from torch import nn


class Hif8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        x, weight = round_hif8(x), round_hif8(weight)
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        rounded = round_hif8(grad)
        return rounded @ weight, rounded.flatten(0, -2).T @ x.flatten(0, -2), grad.flatten(0, -2).sum(0)


def to_fp8(x, dtype):
    limit = torch.finfo(dtype).max
    scale = limit / x.abs().max().float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-limit, limit).to(dtype), 1 / scale


class Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        x8, x_scale = to_fp8(x.flatten(0, -2), torch.float8_e4m3fn)
        w8, w_scale = to_fp8(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(x8, x_scale, w8, w_scale)
        ctx.biased = bias is not None
        y = torch._scaled_mm(x8, w8.T, x_scale, w_scale, bias, out_dtype=x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx, grad):
        x8, x_scale, w8, w_scale = ctx.saved_tensors
        g8, g_scale = to_fp8(grad.flatten(0, -2), torch.float8_e5m2)
        dx = torch._scaled_mm(g8, w8.T.contiguous().T, g_scale, w_scale, out_dtype=grad.dtype)
        dw = torch._scaled_mm(g8.T.contiguous(), x8.T.contiguous().T, g_scale, x_scale, out_dtype=grad.dtype)
        return dx.unflatten(0, grad.shape[:-1]), dw, grad.flatten(0, -2).sum(0) if ctx.biased else None


def binade(x):
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def round_mxfp4(x, dim):
    """In blocks of 32 along dim, with bit tricks that Inductor fuses."""
    blocks = x.float().unflatten(dim, (-1, 32))
    scale = binade(blocks.abs().amax(dim + 1, keepdim=True)).clamp(min=2.0**-124) / 4
    y = (blocks / scale).clamp(-6, 6)
    step = binade(y).clamp(min=1) / 2
    return ((y / step).round() * step * scale).flatten(dim, dim + 1).bfloat16()


class Mxfp4Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return round_mxfp4(x, 1) @ round_mxfp4(weight, 1).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return round_mxfp4(grad, 1) @ round_mxfp4(weight, 0), (round_mxfp4(grad, 0).T @ round_mxfp4(x, 0)).float()


class Mxfp4Linear(nn.Linear):
    def forward(self, x):
        y = Mxfp4Matmul.apply(x.flatten(0, -2).bfloat16(), self.weight).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.bfloat16()


class Fp8Linear(nn.Linear):
    def forward(self, x):
        bias = None if self.bias is None else self.bias.bfloat16()
        return Fp8Matmul.apply(x.bfloat16(), self.weight.bfloat16(), bias)


class Hif8Linear(nn.Linear):
    def forward(self, x):
        return Hif8Matmul.apply(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16())


LINEARS = dict.fromkeys(("fp32", "bf16", "torchao"), nn.Linear) | {
    "fp8": Fp8Linear,
    "hif8": Hif8Linear,
    "mxfp4": Mxfp4Linear,
}
