"""Gives vLLM the load format "peerlane". Checked against vLLM's source, but it has never run."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform

from .safetensors import iter_tensors


class ModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM finds or downloads the safetensors files as it always does. Only the reading is peerlane's."""

    def __init__(self, load_config: Any) -> None:
        load_config = copy.copy(load_config)
        load_config.load_format = "safetensors"
        super().__init__(load_config)

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        files = self._prepare_weights(source.model_or_path, source.subfolder, source.revision, False, source.allow_patterns_overrides)[1]
        progress = None if self.load_config.use_tqdm_on_load else False
        for name, tensor in iter_tensors(sorted(files), current_platform.device_type, progress=progress):
            yield source.prefix + name, tensor


def register() -> None:
    register_model_loader("peerlane")(ModelLoader)
