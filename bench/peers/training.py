"""A training step: forward, backward, clipping and AdamW on float32 weights.

The modes are eager, reduce-overhead, and graph: compiled, and then the whole step as one CUDA graph.
"""

import contextlib
from types import SimpleNamespace

import torch
from common import median_ms
from models import Decoder
from resnet import ResNet
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import turn


def new_model(job):
    config = SimpleNamespace(**job["config"], precision=job["precision"])
    if job["model"] != "resnet":
        return Decoder(config)
    torch.backends.cudnn.benchmark = True
    return ResNet(config).to(memory_format=torch.channels_last)


def make_step(job, model, forward, batch):
    on_gpu, graphed = job["device"] != "cpu", job["mode"] == "graph"
    optimizer = torch.optim.AdamW(model.parameters(), **job["adamw"], fused=True, capturable=graphed)
    loss_scale = 65536.0 if job["precision"] == "hif8" else 1.0

    def step():
        with contextlib.ExitStack() as modes:
            if on_gpu:
                modes.enter_context(torch.autocast("cuda", torch.bfloat16))
                modes.enter_context(sdpa_kernel(SDPBackend.CUDNN_ATTENTION))
            loss = forward(*batch)
        (loss * loss_scale).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip"] * loss_scale)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def first_losses(job, model, forward):
    """Trains from Taper's weights on its batches. Timed steps then reuse the last batch, which favours the peer."""
    model.load_state_dict(load_file(job["weights"]))
    saved = load_file(job["batches"])
    images = saved["images"].to(job["device"], memory_format=torch.channels_last) if "images" in saved else None
    batches = saved["tokens" if images is None else "labels"].long().to(job["device"])
    batch = batches[0].clone()
    step, losses = make_step(job, model, forward, batch.unbind() if images is None else (images, batch)), []
    for tokens in batches:
        batch.copy_(tokens)
        losses.append(step().item())
    return step, losses


def run(job):
    """Yields the first losses, and then the timing."""
    device, mode = job["device"], job["mode"]
    if device == "cpu":
        torch.set_num_threads(job["threads"])
    else:
        torch.cuda.set_stream(torch.cuda.Stream())
    model = new_model(job).to(device)
    forward = model if mode == "eager" else torch.compile(model, mode="default" if mode == "graph" else mode)
    with turn(job["lock"], after_compiling=mode != "eager"):
        step, losses = first_losses(job, model, forward)
    peak = {} if device == "cpu" else {"peak_bytes": torch.cuda.max_memory_allocated()}
    yield {"losses": losses}
    yield {"ms": median_ms(captured(step) if mode == "graph" else step, device)} | peak
