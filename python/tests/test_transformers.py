"""The two ways of loading a Transformers model that the manual shows."""

from pathlib import Path
from typing import Any

import pytest
import torch
from peerlane.safetensors import load_file, load_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    MixtralConfig,
    MixtralForCausalLM,
)

TOKENS = torch.arange(24).view(2, 12)


def save(directory: Path, configure: Any) -> torch.Tensor:
    """Saves a small model with tied weights in shards. Returns its logits when Transformers itself loads it."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
    model = AutoModelForCausalLM.from_config(configure(**sizes, tie_word_embeddings=True), dtype=torch.bfloat16)
    model.save_pretrained(directory, max_shard_size="40KB")
    assert len(list(directory.glob("*.safetensors"))) > 2
    assert "lm_head" not in (directory / "model.safetensors.index.json").read_text()
    logits: torch.Tensor = AutoModelForCausalLM.from_pretrained(directory)(TOKENS).logits
    return logits


def test_loading_into_a_model_gives_identical_logits(tmp_path: Path) -> None:
    logits = save(tmp_path, LlamaConfig)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
    assert not torch.equal(model(TOKENS).logits, logits)
    load_model(model, tmp_path)
    assert torch.equal(model(TOKENS).logits, logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_model_whose_tensors_transformers_fuses_takes_them_from_load_file(tmp_path: Path) -> None:
    logits, config = save(tmp_path, MixtralConfig), AutoConfig.from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="does not fit"):
        load_model(AutoModelForCausalLM.from_config(config), tmp_path)
    model = MixtralForCausalLM.from_pretrained(None, config=config, state_dict=load_file(tmp_path))
    assert torch.equal(model(TOKENS).logits, logits)
