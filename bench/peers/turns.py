"""The peers compile side by side, but take turns on the GPU. Inductor times its kernels' configurations when they first
run, and on a busy card it would keep poor ones."""

import contextlib
import fcntl
import gc

import torch
import torch._dynamo.callback
import torch._functorch.config

# Otherwise the backward pass would be compiled during the turn.
torch._functorch.config.force_non_lazy_backward_lowering = True


@contextlib.contextmanager
def once_compiled(action, now: bool):
    """Calls `action` once: `now`, or between the block's first compilation and the run of what was compiled."""
    pending = [action]

    def callback(*_):
        if pending:
            pending.pop()()

    torch._dynamo.callback.on_compile_end(callback)
    if now:
        callback()
    yield
    torch._dynamo.callback.callback_handler.remove_end_callback(callback)


@contextlib.contextmanager
def turn(lock_path: str, after_compiling: bool):
    """Holds the GPU for the block, or for what follows the block's first compilation. Leaves its memory free."""
    with open(lock_path, "w") as lock, once_compiled(lambda: fcntl.flock(lock, fcntl.LOCK_EX), not after_compiling):
        yield
        gc.collect()
        torch.cuda.empty_cache()
