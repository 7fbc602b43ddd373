"""transformers' side of models_spec.lua. usage: models.py make|run DEVICE FOLDER [MODEL...]

make saves seeded models into FOLDER. Both then write each model's logits and greedy continuation beside the ids.
"""

import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

GPT2 = {"vocab_size": 1001, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 2}
SIZES = {
    "vocab_size": 1001,
    "max_position_embeddings": 64,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
GEMMA = {"head_dim": 32, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}

SEEDED = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 96}),
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": (
        "llama",
        {"head_dim": 64, "tie_word_embeddings": True, "rope_scaling": {**YARN, **LLAMA3, "rope_type": "llama3"}},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral-whole": (
        "mistral",
        {"sliding_window": None, "rope_scaling": {**YARN, "beta_fast": 2.0, "truncate": False}},
    ),
    "qwen2": ("qwen2", {**WINDOW, "max_window_layers": 1, "rope_scaling": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "olmo2": ("olmo2", {"eos_token_id": 2}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "final_logit_softcapping": 3.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "mixtral": ("mixtral", {**EXPERTS, "sliding_window": 7}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, **WINDOW, "moe_intermediate_size": 48, "mlp_only_layers": [0]}),
}


def configs():
    for name, (kind, settings) in SEEDED.items():
        yield name, transformers.AutoConfig.for_model(kind, **{**(GPT2 if kind == "gpt2" else SIZES), **settings})
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    yield (
        "gemma3-vision",
        transformers.Gemma3Config(text_config={**SIZES, **GEMMA}, vision_config=vision, mm_tokens_per_image=4),
    )


def make(folder):
    for name, config in configs():
        torch.manual_seed(1)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.to(torch.bfloat16 if name == "llama3" else torch.float32)
        model.save_pretrained(folder / "seeded" / name, max_shard_size="400KB" if "llama" in name else "1GB")
        yield folder / "seeded" / name


def run(source, ids, device):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(source, dtype=torch.float32, output_loading_info=True)
    assert not (report["missing_keys"] or report["mismatched_keys"]), report
    model.to(device)
    text = ids = ids.to(device) % model.config.get_text_config().vocab_size
    for _ in range(8):
        text = torch.cat([text, model(text).logits[:, -1:].argmax(-1)], 1)
    output = model(ids, labels=ids)
    results = {"ids": ids, "logits": output.logits, "loss": output.loss, "greedy": text[0, ids.shape[1] :]}
    mask = (torch.arange(ids.shape[1], device=device) >= 3).long()[None]
    positions = 2 * mask.cumsum(1)
    padded = model(ids, attention_mask=mask, position_ids=positions).logits[:, 3:]
    results.update(mask=mask, positions=positions, padded=padded)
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
