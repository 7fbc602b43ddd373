"""Memory-bound kernels and per-call costs, eager and compiled. The sizes are those of ../kernels.lua."""

import time

import torch
import torch.nn.functional as F
from common import fresh_ms, median_ms, round_hif8

ROWS = 65536
WIDE, NARROW = (ROWS, 3072), (4 * ROWS, 768)


def randn(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def lstm_cell(gates, cell):
    i, f, g, o = gates.chunk(4, -1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def residual_layernorm(x, y, weight, bias):
    total = x + y
    return total, F.layer_norm(total, weight.shape, weight, bias)


def cross_entropy(logits, targets):
    log_p = logits.float().log_softmax(-1)
    hit = torch.arange(logits.shape[-1], device="cuda") == targets[:, None]
    return -log_p.gather(1, targets[:, None]).mean(), ((log_p.exp() - hit.float()) / len(targets)).to(logits.dtype)


# Each is a function, and a maker of its arguments.
KERNELS = {
    "bias_gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), lambda: randn(WIDE, 3072)),
    "bias_dropout_add": (lambda x, b, r: F.dropout(x + b, 0.1) + r, lambda: randn(WIDE, 3072, WIDE)),
    "lstm_cell": (lstm_cell, lambda: randn(WIDE, (ROWS, 768))),
    "residual_layernorm": (residual_layernorm, lambda: randn(NARROW, NARROW, 768, 768)),
    "softmax": (lambda x: x.softmax(-1), lambda: randn(WIDE)),
    "column_sum": (lambda x: x.sum(0), lambda: randn(WIDE)),
    "transpose_add": (lambda x, y: x.T + y, lambda: randn((3072, ROWS), WIDE)),
    "round_hif8": (round_hif8, lambda: randn(WIDE)),
    "cross_entropy": (cross_entropy, lambda: [*randn((16384, 50304)), torch.randint(50257, (16384,), device="cuda")]),
}

BLOCK = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 768 * 3072, 768]
GRADIENTS = {"unscale_gpt2": [50304 * 768, 1024 * 768, 768, 768] + 12 * BLOCK, "unscale_small": [1024] * 10000}


def time_kernel(fn, make_arguments):
    compiled, arguments = torch.compile(fn, dynamic=False), make_arguments()
    return {"eager": median_ms(lambda: fn(*arguments)), "compiled": median_ms(lambda: compiled(*arguments))}


def time_unscale(name):
    found, inverse = torch.zeros(1, device="cuda"), torch.full((1,), 0.999, device="cuda")

    def gradients():
        return randn(*GRADIENTS[name], dtype=torch.float32)

    def unscale(grads):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, inverse)

    if name == "unscale_small":
        return {"eager": fresh_ms(gradients, unscale)}
    grads = gradients()
    return {"eager": median_ms(lambda: unscale(grads))}


def time_small_add(count=100_000):
    a, b = randn(64, 64)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        a + b
    torch.cuda.synchronize()
    return {"eager": (time.perf_counter() - start) * 1e3 / count}


def run(job, ready):
    """Gives the milliseconds of each case by mode. It compiles in its turn, since Inductor then tunes the kernels."""
    ready()
    times = {name: time_kernel(*KERNELS[name]) for name in job["names"] if name in KERNELS}
    times |= {name: time_unscale(name) for name in job["names"] if name in GRADIENTS}
    if "eager_op" in job["names"]:
        times["eager_op"] = time_small_add()
    return {"ms": times}
