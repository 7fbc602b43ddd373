"""llm-compressor's side of gptq_spec.lua. usage: gptq.py MODEL IDS LENGTH GROUP OUT

Quantises a folder to INT4 by GPTQ, on the windows of a vector of ids in an npy file, and prints the seconds that took.
"""

import sys
import time

import numpy
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier


def main(source, ids, length, group, out):
    windows = torch.from_numpy(numpy.load(ids)).long().view(-1, int(length))
    data = torch.utils.data.DataLoader([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in windows])
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": int(group), "symmetric": True}
    recipe = GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    started = time.process_time()
    oneshot(model=model, dataset=data, recipe=recipe, processor=transformers.ByT5Tokenizer())  # unused; needs no files
    print(f"{time.process_time() - started:.1f} s of CPU time")
    model.save_pretrained(out, save_compressed=True)


main(*sys.argv[1:])
