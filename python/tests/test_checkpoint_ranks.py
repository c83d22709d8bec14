"""A checkpoint saved by two processes and loaded by three. The checks are in checkpoint_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks: int, *arguments: str | Path) -> None:
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    program = Path(__file__).with_name("checkpoint_ranks.py")
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, f"--nproc-per-node={ranks}", program, *arguments]
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True)


def test_two_ranks_save_and_three_read_only_their_shares(tmp_path: Path) -> None:
    torchrun(2, "save", tmp_path)
    torchrun(3, "load", tmp_path)
