"""The other side of files_spec.lua. usage: files.py TASK FOLDER"""

import ctypes
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

MATRIX = [[0, 1, 2], [3, 4, 6]]
PLAIN = ["float64", "float32", "float16", "int64", "int32", "uint8", "bool"]
NARROW = {"bfloat16": "bfloat16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
WIDENED = ["int8", "int16", "uint16", "uint32", "uint64"]


def matrix(name):
    return torch.tensor(MATRIX).to(getattr(torch, NARROW.get(name, name)))


def array(name):
    return np.array(MATRIX).astype(getattr(ml_dtypes, NARROW[name]) if name in NARROW else name)


def same(a, b):
    return a.dtype == b.dtype and torch.equal(a.cpu().double(), b.cpu().double())


def write(folder):
    names = [*PLAIN, *NARROW, *WIDENED]
    tensors = {name: matrix(name) for name in names} | {"scalar": torch.tensor(2.5), "é\n": torch.zeros(0, 3)}
    save_file(tensors, folder / "all.safetensors", metadata={"note": "é"})
    for name in names:
        np.save(folder / f"{name}.npy", array(name))
    for name in PLAIN + WIDENED:
        for version in (1, 2, 3):
            turned = np.asfortranarray(array(name).astype(array(name).dtype.newbyteorder(">")))
            with open(folder / f"{name}.{version}.npy", "wb") as file:
                np.lib.format.write_array(file, turned, version=(version, 0))


def read(folder):
    tensors = load_file(folder / "all.safetensors")
    for name in [*PLAIN, *NARROW]:
        assert same(tensors[name], matrix(name).T), name
        loaded, wanted = np.load(folder / f"{name}.npy", mmap_mode="r"), array(name).T
        assert (loaded.shape, loaded.tobytes()) == (wanted.shape, wanted.tobytes()), name
        assert name in NARROW or loaded.dtype == wanted.dtype, name
    assert same(tensors["hif8"], matrix("uint8"))
    with safe_open(folder / "all.safetensors", "pt") as file:
        print(file.metadata()["note"])


def events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = EventAccumulator(str(folder)).Reload()
    histogram = run.Histograms("w")[0].histogram_value
    found = {
        "loss": [[event.step, event.value] for event in run.Scalars("loss")],
        "text": run.Tensors("sample")[0].tensor_proto.string_val[0].decode(),
        "plugin": run.SummaryMetadata("sample").plugin_data.plugin_name,
        "histogram": [histogram.min, histogram.max, histogram.num, histogram.sum, sum(histogram.bucket)],
        "time": run.FirstEventTimestamp(),
    }
    print(json.dumps(found))


def declare(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


def dlpack(library, device):
    """Sends each tensor through Taper's C interface, which writes to it, and back."""
    taper, api, pointer, text = ctypes.CDLL(str(library)), ctypes.pythonapi, ctypes.c_void_p, ctypes.c_char_p
    unwrap = declare(api, "PyCapsule_GetPointer", pointer, ctypes.py_object, text)
    rename = declare(api, "PyCapsule_SetName", ctypes.c_int, ctypes.py_object, text)
    wrap = declare(api, "PyCapsule_New", ctypes.py_object, pointer, text, pointer)
    borrow = declare(taper, "tp_from_dlpack", pointer, pointer, ctypes.c_bool)
    lend = declare(taper, "tp_to_dlpack", pointer, pointer, ctypes.c_bool)
    select = declare(taper, "tp_select", pointer, pointer, ctypes.c_int, ctypes.c_int64)
    copy = declare(taper, "tp_copy", ctypes.c_int, pointer, pointer)
    number = declare(taper, "tp_scalar", pointer, ctypes.c_double)
    end_scope = declare(taper, "tp_scope_end", None, ctypes.c_size_t)
    error = declare(taper, "tp_last_error", text)
    forms = [(True, b"dltensor", None), (False, b"dltensor_versioned", (1, 1))]
    for name in [*PLAIN, *NARROW]:
        for legacy, label, version in forms:
            x, wanted = matrix(name).to(device).T[1:], matrix(name).T[1:]
            capsule = x.__dlpack__(max_version=version)
            if device == "cuda":
                torch.cuda.synchronize()
            inside = borrow(unwrap(capsule, label), legacy)
            rename(capsule, b"used")
            assert inside and copy(select(inside, 0, 1), number(1)) == 0, error()
            back = torch.utils.dlpack.from_dlpack(wrap(lend(inside, legacy), label, None))
            end_scope(0)
            wanted[1] = 1
            assert same(x, wanted) and same(back, wanted), name
            assert (back.data_ptr(), back.stride()) == (x.data_ptr(), x.stride()), name
            del back
    print("shared")


globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
