"""usage: worker.py FOLDER. The PyTorch side of the protocol in ../process.lua."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch


def ready() -> None:
    """Says that all is compiled, and returns when this worker may measure."""
    (folder / "ready").touch()
    if not sys.stdin.readline():
        os._exit(0)


folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
figures = importlib.import_module(job["kind"]).run(job, ready)
(folder / "timed.json").write_text(json.dumps(figures | {"pytorch": torch.__version__}, allow_nan=False))
os._exit(0)  # the next case is waiting, and tidying up takes seconds
