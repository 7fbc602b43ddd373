"""Linear layers in FP8 (per-tensor current scaling) and in emulated HiF8."""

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
        y = torch._scaled_mm(x8, w8.T, x_scale, w_scale, bias, out_dtype=x.dtype, use_fast_accum=True)
        return y.unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx, grad):
        x8, x_scale, w8, w_scale = ctx.saved_tensors
        g8, g_scale = to_fp8(grad.flatten(0, -2), torch.float8_e5m2)
        dx = torch._scaled_mm(g8, w8.T.contiguous().T, g_scale, w_scale, out_dtype=grad.dtype)
        dw = torch._scaled_mm(g8.T.contiguous(), x8.T.contiguous().T, g_scale, x_scale, out_dtype=grad.dtype)
        return dx.unflatten(0, grad.shape[:-1]), dw, grad.flatten(0, -2).sum(0)


class Fp8Linear(nn.Linear):
    def forward(self, x):
        return Fp8Matmul.apply(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16())


class Hif8Linear(nn.Linear):
    def forward(self, x):
        return Hif8Matmul.apply(x.bfloat16(), self.weight.bfloat16(), self.bias.bfloat16())


LINEARS = {"fp32": nn.Linear, "bf16": nn.Linear, "fp8": Fp8Linear, "hif8": Hif8Linear}
