"""What hatchling needs to build the wheel: the version, and the libraries."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Version(MetadataHookInterface):  # type: ignore[misc, unused-ignore]
    def update(self, metadata: dict[str, Any]) -> None:
        header = Path(self.root, "cgo/peerlane.h").read_text()
        metadata["version"] = ".".join(re.findall(r"#define PEERLANE_VERSION_[A-Z]+ (\d+)", header))


class Libraries(BuildHookInterface):  # type: ignore[misc, type-arg, unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # `setup` would install a missing compiler, which is not for pip to do. `core.ids` compiles
        # everything a second time, only to learn what -B settles.
        subprocess.run(["make", "-B", "-o", "setup", "-o", "build/core.ids", "wheel-libraries"], cwd=self.root, check=True)
        build_data["force_include"]["build/wheel-libraries"] = "peerlane/lib"
        build_data["pure_python"] = False
        # Only `make wheel` builds for other machines than this one, and it says for which.
        platform = os.environ.get("PEERLANE_WHEEL_PLATFORM", sysconfig.get_platform().replace("-", "_"))
        build_data["tag"] = f"py3-none-{platform}"
