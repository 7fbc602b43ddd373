"""compressed-tensors' side of compressed_spec.lua. usage: compressed.py FOLDER [SCHEME...]

Writes a seeded model in each preset scheme into FOLDER/models. Then gives the logits of every model there.
"""

import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}


def blocks(weight, settings):
    """The weight as (rows of scales, columns of scales, elements that share one)."""
    rows, columns = weight.shape
    sides = {"tensor": (rows, columns), "channel": (1, columns), "block": settings.block_structure}
    height, width = sides.get(settings.strategy, (1, settings.group_size))
    return weight.view(rows // height, height, columns // width, width).transpose(1, 2).flatten(2)


def calibrate(layer):
    settings, gain = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        gain = layer.weight_global_scale.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
    if hasattr(layer, "input_global_scale"):
        # Their weights pass through bfloat16, and 4-bit inputs would magnify that. With a power of two it is exact.
        gain.copy_(gain.log2().floor().exp2())
    values = blocks(layer.weight, settings)
    scale, zero = calculate_qparams(values.amin(2), values.amax(2), settings, gain)
    layer.weight_scale.copy_(scale.view(layer.weight_scale.shape))
    if not settings.symmetric:
        layer.weight_zero_point.copy_(zero)
    for name, value in (("input_scale", 0.01), ("input_global_scale", 300.0)):
        if hasattr(layer, name):
            getattr(layer, name).fill_(value)


def make(place, scheme):
    torch.manual_seed(1)
    config = transformers.Qwen2Config(vocab_size=100, num_hidden_layers=1, initializer_range=0.05, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config)
    groups = {"group_0": preset_name_to_scheme(scheme, ["Linear"])}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(place)
    compressor.update_config(place)


def widen(module):
    module.float()


def main(folder, *schemes):
    for scheme in schemes:
        make(Path(folder, "models", scheme), scheme)
    # Where inputs are rounded too, a last bit can change a code, and only many tokens average that out.
    ids = torch.randint(100, (64, 32), generator=torch.Generator().manual_seed(1))
    results = {"ids": ids}
    for place in Path(folder, "models").iterdir():
        model = transformers.AutoModelForCausalLM.from_pretrained(place, dtype=torch.float32)
        # The first call unpacks the weights, and FP4 ones always to bfloat16.
        model.model.register_forward_pre_hook(lambda module, _: widen(module))
        results[place.name] = model(ids).logits.float().contiguous()
    save_file(results, Path(folder, "logits.safetensors"))


with torch.no_grad():
    main(*sys.argv[1:])
