"""Uses the package that wheel.sh has installed under the working directory: wheel_user.py files|model"""

import compileall
import importlib.metadata
import logging
import os
import sys
from pathlib import Path

import peerlane


def files() -> None:
    assert compileall.compile_dir(Path(peerlane.__file__).parent, force=True, quiet=1)
    data = os.urandom(3_000_001)
    with peerlane.create("data") as file:
        file.write(data)
    with peerlane.open("data") as file:
        file.read(back := bytearray(len(data)))
    assert back == data
    print(peerlane.__version__, "{}.{}".format(*sys.version_info), os.confstr("CS_GNU_LIBC_VERSION"))


def model() -> None:
    import safetensors.torch
    import torch
    from peerlane.safetensors import load_model

    saved, loaded = torch.nn.Linear(500, 700), torch.nn.Linear(500, 700)
    safetensors.torch.save_model(saved, "model.safetensors")
    load_model(loaded, "model.safetensors")
    assert all(map(torch.equal, loaded.parameters(), saved.parameters()))
    (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins")
    assert plugin.value == "peerlane.vllm:register"
    print(importlib.metadata.version("peerlane"))


logging.getLogger("peerlane").setLevel(logging.ERROR)
{"files": files, "model": model}[sys.argv[1]]()
libraries = {line.split(maxsplit=5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if "libpeerlane" in line}
assert len(libraries) == 2 and all(Path(path).is_relative_to(Path.cwd()) for path in libraries), libraries
