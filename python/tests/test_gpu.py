"""What can be tested of GPUs without one. tests/e2e/python runs the stand-in's cases peer-to-peer."""

import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_a_gpu_without_peer_to_peer_is_staged_and_says_why_once(tmp_path: Path) -> None:
    subprocess.run(["make", "-s", "-j2", "-C", HERE.parents[1] / "tests" / "standin", f"O={tmp_path}/lib"], check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}/lib", "STANDIN_NO_RDMA": "1"}
    command = [sys.executable, str(HERE / "standin_cases.py"), str(tmp_path), "staged"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.stdout == "0 bytes were read peer-to-peer\n", done.stderr
    assert re.fullmatch(r"peerlane: not peer-to-peer: .+ \(route staged, reason gpu; see `peerlane doctor`\)\n", done.stderr)


def test_the_check_for_a_real_gpu_runs_as_far_as_it_can_without_one(tmp_path: Path) -> None:
    subprocess.run([sys.executable, HERE / "cuda_tensors.py", "cpu", "host", tmp_path], check=True, timeout=300)
