"""Write a tiny random Llama chat model: `python -m tests.tiny_model OUT`."""

import json
import sys
from pathlib import Path

# Importing torch and transformers would take far longer than writing their files directly.
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HIDDEN, INTERMEDIATE, LAYERS = 32, 64, 2
PAD, END = "<|pad|>", "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}" + END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def _byte_tokenizer() -> Tokenizer:
    """One token per byte, so any text can be encoded without training a vocabulary."""
    symbols = [PAD, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([PAD, END])
    return tokenizer


def _write_weights(path: Path, vocabulary: int) -> None:
    matrices = {"model.embed_tokens": (vocabulary, HIDDEN), "lm_head": (vocabulary, HIDDEN)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        matrices |= {f"{layer}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
        matrices |= {f"{layer}.mlp.{name}_proj": (INTERMEDIATE, HIDDEN) for name in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = (HIDDEN, INTERMEDIATE)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.02, shape) for name, shape in matrices.items()}
    weights |= {name: np.ones(HIDDEN) for name in norms}
    save_file({f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}, path, {"format": "pt"})
    # safetensors makes the file private, and the cluster's jobs run as another user.
    path.chmod(0o644)


def write(out: Path) -> None:
    """Write the model into `out`, laid out as on the Hugging Face hub."""
    out.mkdir(parents=True, exist_ok=True)
    tokenizer = _byte_tokenizer()
    tokenizer.save(str(out / "tokenizer.json"))
    _write_weights(out / "model.safetensors", tokenizer.get_vocab_size())
    special_ids = {
        "bos_token_id": None,
        "pad_token_id": tokenizer.token_to_id(PAD),
        "eos_token_id": tokenizer.token_to_id(END),
    }
    settings = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 2,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": False,
            **special_ids,
        },
        "generation_config.json": special_ids,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": PAD,
            "eos_token": END,
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, content in settings.items():
        (out / name).write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m tests.tiny_model OUT")
    write(Path(sys.argv[1]))
