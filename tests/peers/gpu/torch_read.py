"""torch_read.py GPU SECONDS FILE: reads FILE and calls .cuda(), again and again."""

import os
import sys
import time

import torch

gpu, seconds, path = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
# Like peerlane's side, this one keeps its memory from one pass to the next.
memory = bytearray(os.path.getsize(path))
tensor = torch.frombuffer(memory, dtype=torch.uint8)


def load() -> None:
    with open(path, "rb") as file:
        if file.readinto(memory) != len(memory):
            sys.exit(f"{path} shrank")
    tensor.cuda(gpu)
    torch.cuda.synchronize(gpu)


load()
passes, took, start = 0, 0.0, time.monotonic()
while took < seconds:
    load()
    passes, took = passes + 1, time.monotonic() - start
print(f"{passes * len(memory) / took:.0f} bytes per second")
