"""Saving and loading a torch.nn.Module, whose weights may be tied."""

from collections.abc import Container, Mapping

import torch

from .._file import Path
from ._load import read
from ._model import Source, open_model
from ._pipeline import UNBOUNDED, Device, to_device
from ._save import extent, save_file, sharing
from ._want import aim, shares_of, want_of


def save_model(model: torch.nn.Module, filename: Path, metadata: Mapping[str, str] | None = None, force_contiguous: bool = True) -> None:
    """Saves one tensor of each tied group, and notes in the metadata which it is."""
    state = model.state_dict()
    dropped = _stand_ins(state, state)
    kept = {name: tensor.contiguous() if force_contiguous else tensor for name, tensor in state.items() if name not in dropped}
    save_file(kept, filename, {**dropped, **(metadata or {})} if dropped else metadata)


def load_model(
    model: torch.nn.Module,
    filename: Source,
    strict: bool = True,
    device: Device = "cpu",
    *,
    progress: bool | None = None,
    backend: str | None = None,
) -> tuple[set[str], list[str]]:
    """Loads straight into a module's own tensors, and returns the missing and the unexpected names.

    Tensors that have no such place, or that a module's own code may change as it loads them, go to `device` first.
    """
    state = model.state_dict()
    plain = {name: tensor for name, tensor in state.items() if type(tensor) is torch.Tensor and not tensor.is_meta}
    with open_model(filename) as holders:
        if hollow := [name for name in holders if isinstance(state.get(name), torch.Tensor) and state[name].is_meta]:
            raise ValueError(f"{hollow[0]} is on the meta device: use model.load_state_dict(load_file(...), assign=True)")
        dropped = _stand_ins(plain, holders)
        hooked = _hooked(model)
        found, wants = {}, []
        for name, shard in holders.items():
            want = want_of(shard, name)
            if name in plain and name not in dropped and not name.startswith(hooked) and plain[name].shape == want.shape:
                want, found[name] = aim(want, plain[name]), plain[name]
            wants.append(want)
        for loaded in read(filename, shares_of(wants), to_device(device), UNBOUNDED, progress):
            found.update(loaded)
    # This runs the hooks and reports wrong shapes. Copying a tensor onto itself costs nothing.
    outcome = model.load_state_dict(found, strict=False)
    missing = set(outcome.missing_keys) - set(dropped)
    unexpected = [*outcome.unexpected_keys, *(name for name in dropped if name in found)]
    if strict and (missing or unexpected):
        raise RuntimeError(f"{filename} does not fit {type(model).__name__}: missing {sorted(missing)}, unexpected {sorted(unexpected)}")
    return missing, unexpected


def _hooked(model: torch.nn.Module) -> tuple[str, ...]:
    """The prefixes of the modules that do not simply copy what they load. They must get the file's dtypes, in tensors apart from theirs."""

    def overrides(module: torch.nn.Module, method: str) -> bool:
        return getattr(getattr(module, method), "__func__", None) is not getattr(torch.nn.Module, method)

    if overrides(model, "load_state_dict"):
        return ("",)
    modules = model.named_modules(remove_duplicate=False)
    return tuple(name and name + "." for name, module in modules if module._load_state_dict_pre_hooks or overrides(module, "_load_from_state_dict"))


def _stand_ins(state: Mapping[str, torch.Tensor], preferred: Container[str]) -> dict[str, str]:
    """Maps each tensor that need not be in a file to the one that holds all of its memory."""
    dropped: dict[str, str] = {}
    for group in sharing(state):
        whole = [name for name in group if _fills_storage(state[name])]
        if not whole:
            raise RuntimeError(f"the tensors {group} share memory, and none of them holds all of it")
        kept = min(whole, key=lambda name: name not in preferred)
        dropped.update((name, kept) for name in group if name != kept)
    return dropped


def _fills_storage(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    return tensor.nbytes == storage.nbytes() and extent(tensor) == (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
