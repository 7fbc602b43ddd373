"""torch.linalg in float32, in the forms that do not wait for the device where there are such. The cases are
../linalg.lua's."""

import torch
from common import median_ms
from torch import linalg

FUNCTIONS = {
    "cholesky": linalg.cholesky_ex,
    "triangular": lambda a: linalg.solve_triangular(a, a, upper=False),
    "solve": lambda a: linalg.solve_ex(a, a),
    "inv": linalg.inv_ex,
    "qr": linalg.qr,
    "eigh": linalg.eigh,
    "svd": linalg.svd,
}


def time(name, device):
    function, sizes = name.split("_")[1:3]
    batch, side = map(int, sizes.split("x"))
    x = torch.randn(batch, side, side, device=device)
    a = x @ x.mT / side + torch.eye(side, device=device)
    return median_ms(lambda: FUNCTIONS[function](a), device, warmup=2, repeats=7)


def run(job, ready):
    """Gives the milliseconds of each case by mode."""
    torch.set_num_threads(job["threads"])
    if job["device"] == "cuda":
        torch.backends.cuda.preferred_linalg_library("cusolver")
    ready()
    return {"ms": {name: {"eager": time(name, job["device"])} for name in job["names"]}}
