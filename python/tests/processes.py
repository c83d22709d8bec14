"""Runs a program in a Python of its own."""

import os
import subprocess
import sys
import textwrap


def run(program: str, *arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    """It must succeed. The limit only turns a hang into a failure."""
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done
