"""transformers' side of models_spec.lua. usage: models.py make|run DEVICE FOLDER [MODEL...]

make saves seeded models into FOLDER. Both then write each model's logits and greedy continuation beside the ids.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

GPT2 = {"vocab_size": 1001, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 2}
LLAMA = {
    "vocab_size": 1001,
    "max_position_embeddings": 64,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def seeded():
    gpt2, llama = transformers.GPT2Config, transformers.LlamaConfig
    yield "gpt2", gpt2(**GPT2)
    yield "gpt2-untied", gpt2(**GPT2, tie_word_embeddings=False, activation_function="gelu", n_inner=96)
    yield "llama", llama(**LLAMA, attention_bias=True, mlp_bias=True)
    rope = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}
    yield "llama3", llama(**LLAMA, num_key_value_heads=2, head_dim=64, tie_word_embeddings=True, rope_scaling=rope)


def make(folder):
    for name, config in seeded():
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.to(torch.bfloat16 if name == "llama3" else torch.float32)
        model.save_pretrained(folder / name, max_shard_size="400KB" if "llama" in name else "1GB")
        yield folder / name


def run(source, ids, device):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(source, dtype=torch.float32, output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    model.to(device)
    text = ids = ids.to(device) % model.config.vocab_size
    for _ in range(8):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
    output = model(ids, labels=ids)
    results = {"ids": ids, "logits": output.logits, "loss": output.loss, "greedy": text[0, ids.shape[1] :]}
    return {name: x.cpu().contiguous() for name, x in results.items()}


def main(task, device, folder, *sources):
    folder = Path(folder)
    ids = load_file(folder / "ids.safetensors")["ids"]
    for source in make(folder) if task == "make" else sources:
        save_file(run(source, ids, device), folder / f"{Path(source).name}.safetensors")
        if Path(source, "tokenizer.json").exists():
            print(*transformers.AutoTokenizer.from_pretrained(source)("Hello, wörld 42").input_ids)


with torch.no_grad():
    main(*sys.argv[1:])
