"""Evaluates expressions in PyTorch: ops_oracle.py CASES.json INPUTS.safetensors RESULTS.safetensors."""

import json
import math
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

# oneDNN's results depend on the processor: with AVX-512, gelu(inf) is NaN.
torch.backends.mkldnn.enabled = False


class Key:
    """key[:, 1] is the key itself."""

    def __getitem__(self, key):
        return key


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def join(*tensors):
    return torch.cat([x.flatten() for x in tensors])


def polar(u, s, vh):
    return u[..., : s.shape[-1]] @ vh[..., : s.shape[-1], :]


def scan(step, h, a, b, w, reverse):
    """The last state, and then all of them."""
    states = [None] * len(a)
    for t in sorted(range(len(a)), reverse=reverse):
        h = states[t] = step(h, a[t], b[t], w)
    return join(h, *states)


def recurrent(layer, weights, *inputs):
    """The output and last state, with the parameters cut from the weights in the order of their names."""
    parameters, at = {}, 0
    for name, own in sorted(layer.named_parameters()):
        parameters[name], at = weights[at : at + own.numel()].view(own.shape), at + own.numel()
    output, state = torch.func.functional_call(layer.to(weights.dtype), parameters, inputs)
    return join(output, *state)


def run(case, tensors):
    """The result, and then each floating input's gradient, as harness.with_gradients gives them."""
    inputs = {name: tensors[f"{case['id']} {name}"].clone() for name in case["uses"]}
    leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
    names = {
        "torch": torch,
        "F": F,
        "L": torch.linalg,
        "join": join,
        "polar": polar,
        "scan": scan,
        "recurrent": recurrent,
        "math": math,
        "set": assigned,
        "key": Key(),
        **dict(zip("IJK", case["sizes"], strict=True)),
    }
    y = eval(case["torch"], names, inputs)
    if not y.requires_grad:
        return [y]
    weights = (torch.arange(y.numel()) % 5 - 1.5).to(y.dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, leaves, weights, materialize_grads=True)]


def main(cases_path, inputs_path, results_path):
    tensors, results = load_file(inputs_path), {}
    with open(cases_path) as file:
        for case in json.load(file):
            try:
                found = run(case, tensors)
            except Exception as error:
                raise RuntimeError(f"{case['torch']}, trial {case['id']}") from error
            for i, y in enumerate(found, 1):
                results[f"{case['id']} {i}"] = y.detach().clone(memory_format=torch.contiguous_format)
    save_file(results, results_path)


main(*sys.argv[1:])
