"""Trains the built-in model, and writes it with its tokenizer and a sample of its text.

    python tools/tiny_model/train.py host/assets/tiny-llama

Needs PyTorch and transformers, and about ten minutes of one CPU core.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from stories import stories
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

END = "<|end|>"
WINDOW = 256
WINDOWS_IN_STEP = 8
STEPS = 6000


def train_tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=768, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def pack(tokenizer: Tokenizer, texts: list[str]) -> torch.Tensor:
    return torch.tensor([token for text in tokenizer.encode_batch(texts) for token in [*text.ids, 0]])


def train(model: LlamaForCausalLM, tokens: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 200, 1 - step / STEPS))
    for step in range(STEPS):
        starts = torch.randint(len(tokens) - WINDOW, (WINDOWS_IN_STEP, 1))
        batch = tokens[starts + torch.arange(WINDOW)]
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 500 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    texts = stories(seed=0, count=60_000)
    tokenizer = train_tokenizer(texts[:5000])
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=WINDOW,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    train(model, pack(tokenizer, texts))

    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config.to_json_file(folder / "config.json")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(special, indent=2) + "\n")
    # Another seed, so that the model has not seen these stories.
    rows = (json.dumps({"text": text}) + "\n" for text in stories(seed=1, count=320))
    (folder / "stories.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
