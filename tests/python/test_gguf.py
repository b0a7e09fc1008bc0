"""GGUF files, with llama.cpp as the judge. Its programs must be on the PATH."""

import json
import os
import shutil
import subprocess
import unicodedata

import numpy
import pytest
import tb_prune
import torch
from conftest import BUILT_IN, FAMILIES, FOLDERS, STORIES, load
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

pytestmark = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")

# What llama.cpp fixes in its code, or leaves out, is set as it has it.
GEMMA3 = {"sliding_window_pattern": 6, "num_hidden_layers": 6}
DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 4}
GEMMA4 = {"layer_types": FAMILIES.GEMMA4["layer_types"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
CHANGES = {
    "qwen3_next": DELTA | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5-with-vision": {"text_config": FAMILIES.CONFIGS["qwen3_5-with-vision"][1]["text_config"] | DELTA},
    "qwen3_5_moe-stacked": DELTA | {"linear_num_value_heads": 8},
    "deepseek_v3-wide": {"rope_interleave": True, "num_hidden_layers": 3, "q_lora_rank": 64},
    "gemma4-with-towers": {"text_config": FAMILIES.CONFIGS["gemma4-with-towers"][1]["text_config"] | GEMMA4},
    "mistral": {"sliding_window": None},
    "qwen2": {"head_dim": 16, "use_sliding_window": False},
    "phi3": {"sliding_window": None},
    "phi3-short": {"original_max_position_embeddings": 256, "max_position_embeddings": 512},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": GEMMA3 | {"query_pre_attn_scalar": 256},
    "gemma3-with-vision": {"text_config": FAMILIES.GEMMA3 | FAMILIES.TOKENS | GEMMA3 | {"query_pre_attn_scalar": 32}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "gpt_neox-serial": {"attention_bias": True},
    "qwen3_moe-stacked": {"norm_topk_prob": True, "use_sliding_window": False},
    "ministral": {"sliding_window": 256},
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4, "use_sliding_window": False},
    "qwen2_moe": {"use_sliding_window": False},
}
REFUSED = {
    "opt": "does not have that family",
    "opt-350m": "does not have that family",
    "qwen3_5_moe-stacked": "blocks of 32",
    "deepseek_v3-wide": "turns neighbours",
    "qwen3_moe-mixed": "dense blocks",
    "qwen3_moe-stacked": "sum to 1",
    "gpt2": "scales attention",
    "gemma2": "scales attention",
    "gpt_neox-serial": "other biases",
    "qwen2": "as wide as",
    "smollm3": "every fourth",
}
TOWERS = ("vision_tower", "multi_modal_projector", "visual", "audio_tower", "embed_vision", "embed_audio")
WINDOW = 96
# The most KL divergence that llama.cpp's 8-bit activations explain.
ROUNDING = 1e-3
MIXED = (
    "fn main() {\n    let x_1 = a[0] + 12345.678;\t// it's DON'T\n\n\n}  In 2026, 1000000 cafés paid €3.50.\r\n"
    "Привет, мир! 你好，世界。 مرحبا שלום नमस्ते 🙂👍🏽   end"  # noqa: RUF001
)


def run(*command):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, check=False, env=os.environ | {"LC_ALL": "C.UTF-8"}
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def llama_predictions(file, tmp_path):
    """The token ids of some windows, and llama.cpp's log-probabilities in the second half of each."""
    (tmp_path / "text.txt").write_text(STORIES)
    flags = [
        "-c",
        WINDOW,
        "-b",
        WINDOW,
        "--chunks",
        4,
        "-t",
        1,
        "--no-warmup",
        "--save-all-logits",
        tmp_path / "logits",
    ]
    run("llama-perplexity", "-m", file, "-f", tmp_path / "text.txt", *flags)
    saved = (tmp_path / "logits").read_bytes()
    window, vocabulary, count = numpy.frombuffer(saved, numpy.int32, 3, offset=8)
    ids = numpy.frombuffer(saved, numpy.int32, window * count, offset=20).reshape(count, window)
    # A row is a scale and an offset, and then 16 bits for each token.
    rows = numpy.frombuffer(saved, numpy.uint16, offset=20 + ids.nbytes).reshape(count, window // 2 - 1, -1)
    scale, offset = numpy.split(rows[..., :4].copy().view(numpy.float32), 2, axis=-1)
    return torch.tensor(ids.astype(numpy.int64)), torch.tensor(rows[..., 4 : 4 + vocabulary] * scale + offset)


def divergence_from_transformers(file, tmp_path):
    """The median over tokens, because a router's near-tie can change a whole one."""
    ids, theirs = llama_predictions(file, tmp_path)
    tb_prune.convert(file, tmp_path / "plain", format="hf", dtype="f32", force=True)
    model = load(tmp_path / "plain", may_lack=TOWERS)
    ours = model(ids).logits[:, WINDOW // 2 : -1].log_softmax(-1)
    return (ours.exp() * (ours - theirs)).sum(-1).abs().median()


def assert_judged_alike(file, tmp_path):
    assert divergence_from_transformers(file, tmp_path) < ROUNDING


def test_the_judge_notices_a_file_without_its_rotary_factors(tmp_path):
    FAMILIES.write(tmp_path / "model", *FAMILIES.CONFIGS["llama3"])
    tb_prune.convert(tmp_path / "model", file := tmp_path / "out.gguf")
    whole, ones = file.read_bytes(), numpy.ones(16, numpy.float32).tobytes()
    # The factors are the file's last tensor.
    file.write_bytes(whole[: -len(ones)] + ones)
    assert divergence_from_transformers(file, tmp_path) > 10 * ROUNDING


@pytest.mark.parametrize(
    "name", [name for name in FAMILIES.CONFIGS if name not in ("opt", "opt-350m", "qwen3_moe-mixed")]
)
def test_llama_cpp_predicts_what_transformers_does_for_every_family(name, quick, tmp_path):
    kind, settings = FAMILIES.CONFIGS[name]
    FAMILIES.write(tmp_path / name, kind, settings | CHANGES.get(name, {}))
    tb_prune.quantize(tmp_path / name, **quick | {"output": tmp_path / "out.gguf"})
    assert_judged_alike(tmp_path / "out.gguf", tmp_path)


@pytest.mark.parametrize("folder", [own for own in FOLDERS if own.name in REFUSED], ids=lambda own: own.name)
def test_what_llama_cpp_would_compute_otherwise_is_refused_while_planning(folder, tmp_path):
    with pytest.raises(tb_prune.ModelError, match=REFUSED[folder.name]):
        tb_prune.quantize(folder, output=tmp_path / "out.gguf", dry_run=True)


@pytest.mark.parametrize("weights", ["int3", "int4", "int8", "f16", "bf16"])
def test_every_type_loads(weights, quick, tmp_path):
    if weights.startswith("int"):
        tb_prune.prune(weights=weights, group_size=32, **quick | {"output": tmp_path / "out.gguf"})
    else:
        tb_prune.convert(BUILT_IN, tmp_path / "out.gguf", dtype=weights)
    assert_judged_alike(tmp_path / "out.gguf", tmp_path)


@pytest.mark.parametrize(("weights", "bits"), [("iq4", 4.25), ("int3", 3.4375)])
@pytest.mark.parametrize("name", ["llama3", "qwen3_moe-stacked"])
def test_super_blocks_load(name, weights, bits, quick, tmp_path):
    kind, settings = FAMILIES.CONFIGS[name]
    wide = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "moe_intermediate_size": 256}
    FAMILIES.write(tmp_path / name, kind, settings | CHANGES.get(name, {}) | wide)
    report = tb_prune.quantize(tmp_path / name, weights=weights, **quick | {"output": tmp_path / "out.gguf"})
    assert report["bits_per_weight"] == bits
    assert_judged_alike(tmp_path / "out.gguf", tmp_path)


def test_heads_that_llama_cpp_reorders_must_be_whole_blocks(tmp_path):
    kind, settings = FAMILIES.CONFIGS["qwen3_5_moe-stacked"]
    FAMILIES.write(tmp_path / "model", kind, settings | {"linear_key_head_dim": 16})
    with pytest.raises(tb_prune.ModelError, match="blocks of 32"):
        tb_prune.quantize(tmp_path / "model", output=tmp_path / "out.gguf", dry_run=True)


UPPER, LOWER, LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
TEKKEN = Regex(
    f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = Regex(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def split_at(digits, behavior="isolated"):
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return pre_tokenizers.Split(Regex(words + rest), behavior, invert=behavior == "removed")


def train_tokenizer(rule):
    """One with fewer tokens than the built-in model has rows, and with merges across digits, spaces and scripts."""
    texts, special = [MIXED] * 30 + [STORIES[:3000]], ["<unk>", "<s>", "</s>"]
    if rule in ("llama", "gemma"):
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        prefix = [normalizers.Prepend("▁")] if rule == "llama" else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        words = [word.replace("你", "") for text in texts for word in text.split(" ")]
        extra = [f"<0x{byte:02X}>" for byte in range(256)]
        tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=700, special_tokens=special + extra))
        stored = json.loads(tokenizer.to_str())
        tokenizer = Tokenizer.from_str(json.dumps(stored | {"added_tokens": stored["added_tokens"][:3]}))
    else:
        first = {"smollm": [pre_tokenizers.Digits(True)], "qwen2": [split_at(r"\p{N}")], "gpt-2": []}
        first |= {"llama-bpe": [split_at(r"\p{N}{1,3}")], "unknown": [split_at(r"\p{N}{1,2}")]}
        first |= {"dbrx": [split_at(r"\p{N}{1,3}", "removed")], "tekken": [pre_tokenizers.Split(TEKKEN, "isolated")]}
        first |= {"qwen35": [pre_tokenizers.Split(QWEN35, "isolated")]}
        first |= {"deepseek-v3": [pre_tokenizers.Split(Regex(own), "isolated") for own in DEEPSEEK]}
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule in ("smollm", "gpt-2"))
        tokenizer = Tokenizer(models.BPE(ignore_merges=rule in ("llama-bpe", "tekken")))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*first[rule], last]), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=special, initial_alphabet=alphabet)
        tokenizer.train_from_iterator(texts, trainer)
    if rule in ("llama", "gemma", "llama-bpe"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def with_tokenizer(rule, tmp_path):
    folder, tokenizer = shutil.copytree(BUILT_IN, tmp_path / "model"), train_tokenizer(rule)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }} ⇒"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder, tokenizer


@pytest.mark.parametrize(
    "rule", ["gpt-2", "smollm", "llama-bpe", "qwen2", "dbrx", "tekken", "qwen35", "deepseek-v3", "llama", "gemma"]
)
def test_llama_cpp_gives_the_same_token_ids(rule, tmp_path, caplog):
    folder, tokenizer = with_tokenizer(rule, tmp_path)
    tb_prune.convert(folder, tmp_path / "out.gguf")
    text = MIXED + STORIES[:500] + "</s>"
    assert ("combining marks" in caplog.text) == (rule == "tekken")
    if rule == "tekken":
        text = "".join(own for own in text if not unicodedata.category(own).startswith("M"))
    (tmp_path / "text.txt").write_bytes(text.encode())
    found = run("llama-tokenize", "-m", tmp_path / "out.gguf", "-f", tmp_path / "text.txt", "--ids", "--no-escape")
    assert json.loads(found) == tokenizer.encode(text).ids
    # The model loads although its table has more rows than the tokenizer has tokens, and has the template.
    llama_predictions(tmp_path / "out.gguf", tmp_path)
    assert "{{ messages[0].content }} ⇒".encode() in (tmp_path / "out.gguf").read_bytes()


def test_an_unknown_way_to_split_text_is_refused(tmp_path):
    folder, _ = with_tokenizer("unknown", tmp_path)
    with pytest.raises(tb_prune.ModelError, match="way to split text"):
        tb_prune.quantize(folder, output=tmp_path / "out.gguf", dry_run=True)
