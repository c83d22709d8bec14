"""Each bad file gets an error that names it and the cause, before any tensor is read."""

import json
import os
import random
import re
from pathlib import Path
from typing import Any

import peerlane
import peerlane.safetensors as ours
import pytest
import safetensors
import safetensors.torch as theirs
import torch
from samples import assert_same, noise, save_sharded

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4976698672\n"
INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"


def framed(header: object, data: int = 0) -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data)


def entry(begin: object, end: object, shape: object = None, dtype: object = "U8") -> dict[str, object]:
    size: Any = [end - begin] if isinstance(begin, int) and isinstance(end, int) else [1]
    return {"dtype": dtype, "shape": size if shape is None else shape, "data_offsets": [begin, end]}


BAD = {
    "empty": (b"", "cut off: it has 0 bytes"),
    "cut in the length": (b"\x10\0\0", "cut off: it has 3 bytes"),
    "cut in the header": (framed({"a": entry(0, 4)})[:20], "cut off: it has 20 bytes, and its header alone needs"),
    "cut in the data": (framed({"a": entry(0, 4)}, 3), "cut off: its tensors need 4 bytes, and it has 3"),
    "pointer": (POINTER, "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><html>404</html>", "not a safetensors file: it starts with b'<!DOCTYPE"),
    "pickle": (b"PK\x03\x04\x00\x00\x08\x08" + bytes(99), "not a safetensors file"),
    "zeros": (bytes(4096), "starts with zeros"),
    "huge header": ((100_000_001).to_bytes(8, "little") + b"{}", "header of 100000001 bytes is past the format's limit"),
    "not UTF-8": (framed(b'{"\xff":1}'), "not JSON in UTF-8"),
    "deep": (framed(b"[" * 200_000), "not JSON"),
    "a list": (framed([]), "not a JSON object"),
    "metadata": (framed({"__metadata__": {"a": 1}}), "does not map strings to strings"),
    "overlap": (framed({"a": entry(0, 4), "b": entry(3, 8)}, 8), "tensors 'a' and 'b' overlap"),
    "inside": (framed({"a": entry(0, 8), "b": entry(1, 2)}, 8), "tensors 'b' and 'a' overlap"),
    "alias": (framed({"a": entry(0, 4), "b": entry(0, 4)}, 4), "tensors 'a' and 'b' overlap"),
    "gap": (framed({"a": entry(0, 4), "b": entry(6, 8)}, 8), "2 bytes before tensor 'b' belong to no tensor"),
    "tail": (framed({"a": entry(0, 4)}, 5), "last 1 bytes belong to no tensor"),
    "backwards": (framed({"a": entry(4, 0, [4])}, 4), "impossible data_offsets"),
    "negative offset": (framed({"a": entry(-4, 0)}), "impossible data_offsets"),
    "float offset": (framed({"a": entry(0, 1.0)}, 1), "impossible data_offsets"),
    "no shape": (framed({"a": {"dtype": "U8", "data_offsets": [0, 1]}}, 1), "'a' lacks a dtype, a shape or two data_offsets"),
    "dtype": (framed({"a": entry(0, 1, dtype="F128")}, 1), "unknown dtype 'F128'"),
    "size": (framed({"a": entry(0, 4, [2], "F32")}, 4), "has 4 bytes, but F32 of shape [2] takes 8"),
    "half a byte": (framed({"a": entry(0, 1, [1], "F4")}, 1), "takes 0.5"),
    "negative shape": (framed({"a": entry(0, 4, [-2, -2])}, 4), "impossible shape"),
    "true": (framed({"a": entry(0, 1, [True])}, 1), "impossible shape"),
    "overflow": (framed({"a": entry(0, 0, [1 << 32] * 100_000)}), "impossible shape"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file(tmp_path: Path, case: str) -> None:
    path, (data, cause) = tmp_path / "bad.safetensors", BAD[case]
    path.write_bytes(data)
    with pytest.raises(safetensors.SafetensorError):
        theirs.load_file(path)
    for load in ours.load_file, ours.safe_open:
        with pytest.raises(ours.SafetensorError, match=f"^{re.escape(str(path))}: .*{re.escape(cause)}") as caught:
            load(path)
        assert len(str(caught.value)) < 500


@pytest.mark.parametrize(("dtype", "shape", "cause"), [("F6_E2M3", [4], "PyTorch does not have"), ("F4", [2, 3], "odd last dimension")])
def test_a_tensor_that_pytorch_cannot_hold_spoils_no_other(tmp_path: Path, dtype: str, shape: list[int], cause: str) -> None:
    (tmp_path / "f").write_bytes(framed({"a": entry(0, 3, shape, dtype), "b": entry(3, 4)}, 4))
    with pytest.raises(ours.SafetensorError, match=f"/f: tensor 'a' .*{cause}"):
        ours.load_file(tmp_path / "f")
    assert ours.load_file(tmp_path / "f", names=["b"])["b"].tolist() == [0]


def test_tensors_may_have_the_names_of_fields(tmp_path: Path) -> None:
    tensors = {name: noise((2,), seed=i) for i, name in enumerate(("dtype", "shape", "data_offsets"))}
    theirs.save_file(tensors, tmp_path / "f", dict.fromkeys(tensors, "ab"))
    assert_same(ours.load_file(tmp_path / "f"), tensors)


def test_damaged_headers_are_judged_as_the_library_judges_them() -> None:
    rng, accepted = random.Random(1), 0
    good = theirs.save({"a": noise((2, 3)), "b": noise((0, 2), torch.int8), "c": noise((), torch.int16)}, {"k": "v"})
    for _ in range(3000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data) - 26)] = rng.choice(b'0123468 ,:"[]{}abIF\0\xff')
        try:
            want = theirs.load(bytes(data))
        except safetensors.SafetensorError:
            with pytest.raises(ours.SafetensorError):
                ours.load(bytes(data))
        else:
            accepted += 1
            assert_same(ours.load(bytes(data)), want)
    assert accepted > 20


def index_of(name: object) -> bytes:
    return json.dumps({"weight_map": {"layers.0.0": name}}).encode()


BAD_MODELS: dict[str, tuple[str, bytes | None, str]] = {
    "missing shard": (SECOND, None, f"{INDEX} lists a shard that is missing: .*{SECOND}"),
    "pointer shard": (SECOND, POINTER, f"{SECOND}: this is a Git LFS pointer"),
    "another shard": (SECOND, framed({}), f"{SECOND}: there is no tensor 'layers.1.0', though .*{INDEX} says so"),
    "no index": (INDEX, None, f"there is no {INDEX} to choose among 3 files"),
    "pointer index": (INDEX, POINTER, f"{INDEX}: this is a Git LFS pointer"),
    "cut index": (INDEX, index_of(SECOND)[:-9], f"{INDEX}: the index is cut off"),
    "no map": (INDEX, b'{"metadata": {}}', f"{INDEX}: the index has no weight_map"),
    "number": (INDEX, index_of(1), f"{INDEX}: the index has no weight_map"),
    "parent": (INDEX, index_of("../outside"), f"{INDEX}: the shard '../outside' lies outside"),
    "detour": (INDEX, index_of("x/../../outside"), "lies outside"),
    "absolute": (INDEX, index_of("/absent/outside"), "lies outside"),
    "no name": (INDEX, index_of(""), "'' is not a file's name"),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_a_bad_model(tmp_path: Path, case: str) -> None:
    name, data, message = BAD_MODELS[case]
    save_sharded(tmp_path, each=2)
    (tmp_path / name).unlink()
    if data is not None:
        (tmp_path / name).write_bytes(data)
    before = peerlane.counters()
    with pytest.raises(FileNotFoundError if case == "missing shard" else ours.SafetensorError, match=message):
        ours.load_file(tmp_path)
    assert peerlane.counters() == before


def test_what_is_no_model(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="no safetensors file or index"):
        ours.load_file(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ours.load_file(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ours.SafetensorError, match="pipe: not a regular file"):
        ours.load_file(tmp_path / "pipe")
    theirs.save_file({"a": noise((1,))}, tmp_path / SECOND)
    with pytest.raises(ours.SafetensorError, match="one shard of several, and their index is missing"):
        ours.load_file(tmp_path)
    with pytest.raises(ours.SafetensorError, match="tensor 'a' is also in"):
        ours.load_file([tmp_path / SECOND] * 2)


def test_an_index_that_is_a_device_is_not_read(tmp_path: Path) -> None:
    """A pipe would never end, nor would a link to /dev/zero."""
    (tmp_path / INDEX).symlink_to("/dev/null")
    with pytest.raises(ours.SafetensorError, match=f"{INDEX}: not a regular file"):
        ours.load_file(tmp_path)


def test_a_file_that_is_cut_off_while_it_is_open(tmp_path: Path) -> None:
    theirs.save_file({"a": noise((9000,))}, tmp_path / "f")
    with ours.safe_open(tmp_path / "f", "pt") as file:
        os.truncate(tmp_path / "f", 20_000)
        with pytest.raises(EOFError, match="/f: the file has been cut off"):
            file.get_tensor("a")
