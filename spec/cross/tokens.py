"""The reference tokenizer. usage: tokens.py FOLDER MANUAL NAME=TOKENIZER.JSON...

Writes the texts, and for each tokenizer NAME.json and the ids of each text. A tokenizer named gpt2 is also dressed as
Llama 3's, with its pattern, whole words and first token, and once more with a prefix space.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SCRIPTS = [
    "Съешь же ещё этих мягких французских булок. Καλημέρα, κόσμε! Tiếng Việt, e\u0301 ﬁ ǅ ſ K",
    "你好，世界。日本語のテキスト、ｶﾀｶﾅ。한국어 문장입니다. สวัสดีชาวโลก ๑๒๓",
    "مرحبا بالعالم ١٢٣ שלום עולם नमस्ते दुनिया १२३ ሰላም ½ Ⅻ x² 1234567.89",
    "👩‍👩‍👧‍👦 🇯🇵🇧🇷 👍🏽❤️ 😀😀 \U0001fae0 \U000e0067 \U0010ffff \ufeff\ufffd",
    " \t\n\r\n\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000  x \0\x04\x7f  \n\n  ",
    "IT'S it's we'LL 'ſ ''t <|endoftext|> <|im_start|>user\n<|im_end|><|endoftext <repo_name>",
]


def texts(manual):
    chance, alphabet = random.Random(1), "".join(SCRIPTS)
    files = sorted(path for path in manual.rglob("*") if path.is_file())
    found = [path.read_bytes().decode() for path in files] + SCRIPTS + [""]
    found += ["".join(chance.choices(alphabet, k=2000)) for _ in range(50)]
    found += ["".join(chance.choices(letters, k=50000)) for letters in ("ab", "etaoinshr", "-=", " \n", "0123", "世界")]
    return found + [letter * 30001 for letter in "a -é"]


def variants(name, path):
    yield name, Tokenizer.from_file(path)
    if name != "gpt2":
        return
    settings = json.loads(Path(path).read_text())
    settings["model"]["ignore_merges"] = True
    llama3 = Tokenizer.from_str(json.dumps(settings))
    steps = [pre_tokenizers.Split(Regex(LLAMA3), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    llama3.pre_tokenizer = pre_tokenizers.Sequence(steps)
    llama3.add_special_tokens(["<|begin_of_text|>"])
    template = processors.TemplateProcessing("<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 50257)])
    llama3.post_processor = processors.Sequence([processors.ByteLevel(), template])
    yield "llama3", llama3
    spaced = Tokenizer.from_file(path)
    spaced.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    yield "spaced", spaced


def main(folder, manual, *named):
    everything = texts(Path(manual))
    Path(folder, "texts.json").write_text(json.dumps(everything))
    for word in named:
        for name, tokenizer in variants(*word.split("=", 1)):
            tokenizer.save(f"{folder}/{name}.json")
            ids = {str(i): np.int32(each.ids) for i, each in enumerate(tokenizer.encode_batch_fast(everything), 1)}
            save_file(ids, f"{folder}/{name}.safetensors")


main(*sys.argv[1:])
