"""What importing the package does."""

import subprocess
import sys


def test_import_needs_neither_torch_nor_numpy_and_starts_no_thread() -> None:
    program = "import os, sys, peerlane; print({'torch', 'numpy'} & set(sys.modules), len(os.listdir('/proc/self/task')))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() 1\n"
