"""The reference tokenizers. usage: tokens.py FOLDER MANUAL NAME=TOKENIZER.JSON...

Writes the texts, and for each tokenizer a folder NAME and the ids of each text. Besides the published ones, there are
stand-ins for those that are gated: GPT-2's vocabulary with Llama 3's, Qwen's and OLMo 2's steps, and a vocabulary of
characters that is trained here with Llama 2's, Mistral's and Gemma's. The rest try one kind of step each.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
BEHAVIORS = ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"]
SCRIPTS = [
    "Съешь же ещё этих мягких французских булок. Καλημέρα, κόσμε! Tiếng Việt, e\u0301 ﬁ ǅ ſ K",
    "你好，世界。日本語のテキスト、ｶﾀｶﾅ。한국어 문장입니다. สวัสดีชาวโลก ๑๒๓",
    "مرحبا بالعالم ١٢٣ שלום עולם नमस्ते दुनिया १२३ ሰላም ½ Ⅻ x² 1234567.89",
    "👩‍👩‍👧‍👦 🇯🇵🇧🇷 👍🏽❤️ 😀😀 \U0001fae0 \U000e0067 \U0010ffff \ufeff\ufffd",
    " \t\n\r\n\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000  x \0\x04\x7f  \n\n  ",
    "IT'S it's we'LL 'ſ ''t <|endoftext|> <|im_start|>user\n<|im_end|><|endoftext <repo_name>",
    "a\u0323\u0307 q\u0307\u0323 \u1100\u1161\u11a8 \u212b \u0958 \u0344 ▁ ▁▁x",
]
PIECES = [
    "<s>",
    "</s>",
    "<mask>",
    "<l>",
    "<r>",
    "<w>",
    "<é>",
    "<e\u0301>",
    " ",
    "  ",
    "\n",
    "\u3000",
    "a",
    "_",
    "é",
    ".",
]


def texts(manual):
    """Three lists: short texts, long words and the manual's pages."""
    chance, alphabet = random.Random(1), "".join(SCRIPTS)
    pages = [path.read_bytes().decode() for path in sorted(manual.rglob("*")) if path.is_file()]
    short = [*SCRIPTS, "", pages[0]] + ["".join(chance.choices(alphabet, k=500)) for _ in range(40)]
    short += ["".join(chance.choices(PIECES, k=12)) for _ in range(200)]
    long = ["".join(chance.choices(letters, k=50000)) for letters in ("ab", "etaoinshr", "-=", " \n", "0123", "世界")]
    return short, long + [letter * 30001 for letter in "a -é"], pages


def changed(base, model=None, **steps):
    settings = json.loads(base.to_str())
    settings["model"].update(model or {})
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    return tokenizer


def first_token(token, index):
    return processors.TemplateProcessing(f"{token} $A", special_tokens=[(token, index)])


def byte_level(gpt2):
    def words(pattern, behavior="isolated", invert=False):
        return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.ByteLevel(False, use_regex=False)])

    framed = processors.Sequence([processors.ByteLevel(), first_token("<|endoftext|>", 50256)])
    yield "llama3", changed(gpt2, {"ignore_merges": True}, pre_tokenizer=words(LLAMA3), post_processor=framed)
    yield "qwen", changed(gpt2, normalizer=normalizers.NFC(), pre_tokenizer=words(LLAMA3.replace("{1,3}", "")))
    yield "olmo2", changed(gpt2, pre_tokenizer=words(LLAMA3, "removed", True))
    yield "spaced", changed(gpt2, pre_tokenizer=pre.ByteLevel(add_prefix_space=True))


def characters(pages):
    """A vocabulary as SentencePiece makes them, with a token for each byte."""
    trained = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    trained.pre_tokenizer = pre.Metaspace()
    reserved = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=3000, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator(pages + SCRIPTS[:2] * 20, trainer)
    settings = json.loads(trained.to_str())
    settings["added_tokens"], settings["pre_tokenizer"] = settings["added_tokens"][:3], None
    base = Tokenizer.from_str(json.dumps(settings))

    spaces, join = normalizers.Replace(" ", "▁"), [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    base.decoder, base.post_processor = decoders.Sequence([*join, decoders.Strip(" ", 1)]), first_token("<s>", 1)
    llama2 = changed(base, normalizer=normalizers.Sequence([normalizers.Prepend("▁"), spaces]))
    yield "llama2", llama2
    yield "mistral", changed(base, pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False))
    gemma = pre.Split(" ", "merged_with_previous")
    yield "gemma", changed(base, normalizer=spaces, pre_tokenizer=gemma, decoder=decoders.Sequence(join))
    for scheme in ("always", "first", "never"):
        split = pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme=scheme)])
        unknown = {"byte_fallback": False, "fuse_unk": scheme == "first"}
        yield scheme, changed(base, unknown, pre_tokenizer=split, decoder=decoders.Metaspace(prepend_scheme=scheme))
    for behavior in BEHAVIORS:
        for invert in (False, True):
            for name, pattern in (("letter", r"[ae\s]"), ("empty", r"\b|e*")):
                split = pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.Metaspace(split=False)])
                yield f"{behavior}-{invert}-{name}", changed(base, pre_tokenizer=split)
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        tokenizer = changed(base, normalizer=getattr(normalizers, form)())
        flags = {"<l>": "lstrip", "<r>": "rstrip", "<w>": "single_word", "<é>": "normalized"}
        tokenizer.add_tokens(
            [AddedToken(text, **{"normalized": "K" in form, flag: True}) for text, flag in flags.items()]
        )
        yield form, tokenizer
    for name, settings in (("legacy", {"legacy": True}), ("modern", {}), ("unspaced", {"add_prefix_space": False})):
        yield f"llama2-{name}", llama2, {"tokenizer_class": "LlamaTokenizer", "pad_token": "<mask>", **settings}


def main(folder, manual, *named):
    short, long, pages = texts(Path(manual))
    Path(folder, "texts.json").write_text(json.dumps(short + long + pages))
    published = {name: Tokenizer.from_file(path) for name, path in (word.split("=", 1) for word in named)}
    for name, tokenizer, *config in [*published.items(), *byte_level(published["gpt2"]), *characters(pages[::20])]:
        place = Path(folder, "tokenizers", name)
        place.mkdir(parents=True)
        tokenizer.save(str(place / "tokenizer.json"))
        if config:
            (place / "tokenizer_config.json").write_text(json.dumps(config[0]))
            tokenizer = AutoTokenizer.from_pretrained(place).backend_tokenizer
        chosen = short + {"gpt2": long + pages, "smollm2": long, "llama3": long, "llama2": long + pages[:50]}.get(
            name, []
        )
        encoded = [each.ids for each in tokenizer.encode_batch_fast(chosen)]
        save_file({str(i): np.int32(ids) for i, ids in enumerate(encoded, 1)}, place / "ids.safetensors")
        (place / "decoded.json").write_text(json.dumps(tokenizer.decode_batch(encoded[: len(SCRIPTS)], False)))


main(*sys.argv[1:])
