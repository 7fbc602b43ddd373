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


folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text()) | {"lock": folder.parent / "lock"}
stages = importlib.import_module(job["kind"]).run(job)
publish(folder / "ready.json", next(stages) | {"version": torch.__version__, "cudnn": torch.backends.cudnn.version()})
if sys.stdin.readline():
    publish(folder / "timed.json", next(stages))
os._exit(0)  # the next case is waiting, and tidying up takes seconds
