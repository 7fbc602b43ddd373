"""A training step: forward, backward, clipping and the update of float32 weights.

The modes are eager, reduce-overhead, and graph: compiled, and then the whole step as one CUDA graph.
"""

import contextlib
from types import SimpleNamespace

import torch
import torch._dynamo.callback
import torch._functorch.config
from common import median_ms
from models import Decoder
from resnet import ResNet
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel

# Otherwise the backward pass would be compiled during the turn.
torch._functorch.config.force_non_lazy_backward_lowering = True


@contextlib.contextmanager
def once_compiled(action, now: bool):
    """Calls `action` once: `now`, or between the block's first compilation and the run of what was compiled. Inductor
    times its kernels' configurations when they first run, and on a busy card it would keep poor ones."""
    pending = [action]

    def callback(*_):
        if pending:
            pending.pop()()

    torch._dynamo.callback.on_compile_end(callback)
    if now:
        callback()
    yield
    torch._dynamo.callback.callback_handler.remove_end_callback(callback)


def new_model(job):
    config = SimpleNamespace(**job["config"], precision=job["precision"], preset=job["preset"])
    if job["precision"] == "torchao":
        from torchao.float8 import convert_to_float8_training

        return convert_to_float8_training(Decoder(config), module_filter_fn=lambda _, path: path.startswith("blocks"))
    if job["model"] != "resnet":
        return Decoder(config)
    torch.backends.cudnn.benchmark = True
    return ResNet(config).to(memory_format=torch.channels_last)


def hollow_out(model):
    """Compiling needs only the parameters' layouts, so until the turn they all lie in the memory of the largest."""
    largest = max(model.parameters(), key=torch.numel).data
    for p in model.parameters():
        p.data = largest.as_strided(p.shape, p.stride())
    torch.cuda.empty_cache()


def fill(model, path):
    for p in model.parameters():
        p.data = torch.empty_like(p)
    model.load_state_dict(load_file(path))


def new_optimizers(job, model):
    """Muon takes the blocks' matrices, at the rate and decay that `taper train` gives it."""
    adamw = job["adamw"] | {"fused": True, "capturable": job["mode"] == "graph"}
    if job.get("optimizer") != "muon":
        return [torch.optim.AdamW(model.parameters(), **adamw)]
    muon = torch.optim.Muon(model.blocks.parameters(), lr=10 * adamw["lr"], weight_decay=adamw["weight_decay"] / 10)
    return [torch.optim.AdamW([model.embed.weight, model.head.weight], **adamw, eps=1e-7), muon]


def make_step(job, model, forward, batch):
    on_gpu, optimizers = job["device"] != "cpu", new_optimizers(job, model)
    loss_scale = 65536.0 if job["precision"] == "hif8" else 1.0

    def step():
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.autocast(job["device"], torch.bfloat16, enabled=job["precision"] != "fp32"))
            if on_gpu:
                modes.enter_context(sdpa_kernel(SDPBackend.CUDNN_ATTENTION))
            loss = forward(*batch)
        (loss * loss_scale).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip"] * loss_scale)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def load_batches(job):
    """All the batches, the tensor that holds the current one, and the model's arguments, which view that."""
    saved = load_file(job["batches"])
    batches = saved["labels" if "images" in saved else "tokens"].long().to(job["device"])
    batch = batches[0].clone()
    if "images" not in saved:
        return batches, batch, batch.unbind()
    return batches, batch, (saved["images"].to(job["device"], memory_format=torch.channels_last), batch)


def run(job, ready):
    """Trains from Taper's weights on its batches, and gives the losses and the time. Timed steps reuse the last batch,
    which favours the peer."""
    device, mode = job["device"], job["mode"]
    if device == "cpu":
        torch.set_num_threads(job["threads"])
    else:
        torch.cuda.set_stream(torch.cuda.Stream())
    with torch.device(device):
        model = new_model(job)
    hollow_out(model)
    forward = model if mode == "eager" else torch.compile(model, mode="default" if mode == "graph" else mode)
    batches, batch, arguments = load_batches(job)
    step = make_step(job, model, forward, arguments)

    def begin():
        ready()
        fill(model, job["weights"])

    with once_compiled(begin, now=mode == "eager"):
        losses = [step().item()]
    for tokens in batches[1:]:
        batch.copy_(tokens)
        losses.append(step().item())
    peak = {} if device == "cpu" else {"peak_bytes": torch.cuda.max_memory_allocated()}
    return {"losses": losses, "ms": median_ms(captured(step) if mode == "graph" else step, device)} | peak
