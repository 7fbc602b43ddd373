"""usage: worker.py FOLDER. The PyTorch side of the protocol in ../process.lua."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch


def publish(path: Path, value: dict) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.rename(path)


def ready() -> None:
    """Says that all is compiled, and returns when this worker may measure."""
    publish(folder / "ready.json", {"version": torch.__version__, "cudnn": torch.backends.cudnn.version()})
    if not sys.stdin.readline():
        os._exit(0)


folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text()) | {"lock": folder.parent / "lock"}
publish(folder / "timed.json", importlib.import_module(job["kind"]).run(job, ready))
os._exit(0)  # the next case is waiting, and tidying up takes seconds
