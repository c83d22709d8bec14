"""vLLM cannot be installed here. This runs the plug-in against the few names of vLLM's that it uses, and proves no more."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from safetensors.torch import save_file


class DefaultModelLoader:
    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config

    def _prepare_weights(
        self, model_name_or_path: str, subfolder: str | None, revision: str | None, fall_back_to_pt: bool, allow_patterns_overrides: Any
    ) -> tuple[str, list[str], bool, str]:
        if self.load_config.load_format != "safetensors":
            raise ValueError("vLLM refuses a load format that it does not know")
        return model_name_or_path, list(map(str, Path(model_name_or_path, subfolder or "").glob("*.safetensors"))), True, "index"


def test_the_registered_loader_yields_the_files_that_vllm_chooses(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    loaders: dict[str, Any] = {}
    vllm = SimpleNamespace(
        DefaultModelLoader=DefaultModelLoader,
        register_model_loader=lambda name: lambda loader: loaders.setdefault(name, loader),
        current_platform=SimpleNamespace(device_type="cpu"),
    )
    for name in "vllm.model_executor.model_loader", "vllm.platforms":
        monkeypatch.setitem(sys.modules, name, vllm)
    importlib.import_module("peerlane.vllm").register()

    (tmp_path / "text").mkdir()
    for i, name in enumerate("ab"):
        save_file({name: torch.tensor([i, 7])}, tmp_path / "text" / f"{name}.safetensors")
    config = SimpleNamespace(load_format="peerlane", use_tqdm_on_load=True)
    source = SimpleNamespace(model_or_path=str(tmp_path), subfolder="text", revision=None, prefix="model.", allow_patterns_overrides=None)
    weights = loaders["peerlane"](config)._get_weights_iterator(source)
    assert [(name, tensor.tolist()) for name, tensor in weights] == [("model.a", [0, 7]), ("model.b", [1, 7])]
    assert config.load_format == "peerlane"
