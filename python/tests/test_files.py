"""Files, batches, and the kinds of memory that they take."""

import array
import errno
import gc
import mmap
import os
import random
import subprocess
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peerlane
import pytest
import torch
from peerlane import Request, _library
from processes import run

DATA = random.Random(1).randbytes(20 << 20)


@pytest.fixture(scope="module")
def path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path: Path = tmp_path_factory.mktemp("files") / "data"
    path.write_bytes(DATA)
    return path


class OnlyDLPack:
    def __init__(self, source: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldDLPack:
    """A producer from before version 1.0."""

    def __init__(self, source: Any) -> None:
        self._source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream: None = None) -> object:
        return self._source.__dlpack__()


class OnlyCudaArray:
    """The interface may describe any memory that CUDA can reach."""

    def __init__(self, source: Any, **changes: object) -> None:
        self._source, self.__cuda_array_interface__ = source, {**source.__array_interface__, **changes}


KINDS: dict[str, Callable[[Any], object]] = {
    "numpy": lambda a: a,
    "memoryview": memoryview,
    "tensor": torch.from_numpy,
    "parameter": lambda a: torch.nn.Parameter(torch.from_numpy(a)),
    "numpy's dlpack": OnlyDLPack,
    "torch's dlpack": lambda a: OnlyDLPack(torch.from_numpy(a)),
    "old dlpack": OldDLPack,
    "cuda array": OnlyCudaArray,
    "registered": peerlane.Buffer,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 1_500_000])
def test_each_kind_of_memory_is_read_and_written_within_its_bounds(path: Path, tmp_path: Path, kind: str, rows: int) -> None:
    whole = np.zeros((rows + 2, 3), np.float32)
    memory, want = KINDS[kind](whole[1:-1]), DATA[77 : 77 + 12 * rows]
    with peerlane.open(path) as file:
        result = file.read(memory, 77)
    assert (result.bytes, result.routes, result.reasons) == (len(want), {"host": len(want)}, ())
    assert whole.tobytes() == bytes(12) + want + bytes(12)
    with peerlane.create(tmp_path / "copy") as file:
        assert file.write(memory, 5).bytes == len(want)
    assert (tmp_path / "copy").read_bytes() == bytes(5) + want


def test_the_standard_librarys_buffers(path: Path, tmp_path: Path) -> None:
    with peerlane.open(path) as file:
        memories: list[Any] = [bytearray(64), array.array("d", [0] * 8), mmap.mmap(-1, 64)]
        for memory in memories:
            file.read(memory)
            assert bytes(memory) == DATA[:64]
        assert file.read(bytearray()).bytes == 0
    with peerlane.open(tmp_path / "new", "w") as file:
        file.write(b"read-only")
        file.sync()
    with peerlane.open(tmp_path / "new", "r+") as file, open(tmp_path / "new", "rb") as plain, peerlane.adopt(plain.fileno()) as adopted:
        file.write(b"X", 4)
        assert (plain.read(), adopted.size()) == (b"readXonly", 9)


def frozen() -> Any:
    return np.frombuffer(bytes(8), np.uint8)


def emptied() -> torch.Tensor:
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(4)
    return tensor


REFUSED: list[tuple[Callable[[], object], str]] = [
    (lambda: bytes(8), "read-only"),
    (lambda: OnlyDLPack(frozen()), "read-only"),
    (lambda: OnlyCudaArray(frozen()), "read-only"),
    (lambda: np.zeros((4, 4)).T, "not contiguous"),
    (lambda: torch.zeros(4, 4).T, "not contiguous"),
    (lambda: OnlyDLPack(np.zeros(8)[::2]), "not contiguous"),
    (lambda: OnlyCudaArray(np.zeros((4, 4))[:, :2]), "not contiguous"),
    (lambda: OnlyCudaArray(np.zeros(4), mask=object()), "mask"),
    (lambda: np.zeros(4, object), "Python objects"),
    (lambda: torch.zeros(4, device="meta"), "meta device"),
    (lambda: torch.zeros(4).to_sparse(), "sparse"),
    (lambda: torch.zeros(4, dtype=torch.complex64).conj(), "conjugated"),
    (emptied, "no memory of its own"),
    (lambda: [1, 2], "list has neither"),
]


@pytest.mark.parametrize(("make", "message"), REFUSED)
def test_memory_that_a_read_would_spoil_is_refused(path: Path, make: Callable[[], object], message: str) -> None:
    with peerlane.open(path) as file, pytest.raises((ValueError, TypeError), match=message):
        file.read(make())


@pytest.mark.parametrize(("offset", "start", "length"), [(-1, 0, 1), (1 << 64, 0, 1), (0, -1, 1), (0, 9, None), (0, 4, 5), (0, 0, -1)])
def test_a_range_outside_the_memory_or_the_file_is_refused(path: Path, offset: int, start: int, length: int | None) -> None:
    with peerlane.open(path) as file, pytest.raises(ValueError, match="not within|not an offset"):
        peerlane.read([Request(file, bytearray(8), offset, start, length)])


@pytest.mark.parametrize("size", [100, 17 << 20])
def test_a_short_read_is_an_error_unless_it_is_allowed(path: Path, size: int) -> None:
    memory = bytearray(size)
    with peerlane.open(path) as file:
        with pytest.raises(EOFError, match="after 10 bytes"):
            file.read(memory, len(DATA) - 10)
        assert file.read(memory, len(DATA) - 10, partial=True).bytes == 10
    assert memory == DATA[-10:] + bytes(size - 10)


def test_errors_are_pythons_own(path: Path, tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="absent"):
        peerlane.open(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        peerlane.open(tmp_path)
    with pytest.raises(ValueError, match="null byte"):
        peerlane.open(f"{path}\0x")
    with peerlane.open(path) as file:
        for requests in [Request(file, b"x")], [Request(file, b"x"), Request(file, b"y", 9)]:
            with pytest.raises(OSError, match=str(path)) as caught:
                peerlane.write(requests)
            assert caught.value.errno == errno.EBADF
    with pytest.raises(ValueError, match="data is closed"):
        file.read(bytearray(1))


def test_a_created_file_appears_whole_or_not_at_all(tmp_path: Path) -> None:
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), peerlane.create(tmp_path / "f") as file:
        file.write(b"newer")
        raise ZeroDivisionError
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("f", b"old")]


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_of_neighbours_and_strangers(path: Path, seed: int) -> None:
    rng, shared = random.Random(seed), torch.zeros(300 * 9000, dtype=torch.uint8)
    with peerlane.open(path) as file, peerlane.Batch() as batch:
        requests, offset = [], 0
        for i in range(300):
            length = rng.choice((0, 1, 512, 4096, rng.randrange(9000)))
            memory = rng.choice((torch.zeros(length, dtype=torch.uint8), np.zeros(length, np.uint8), shared[9000 * i :][:length]))
            offset = rng.choice((offset, offset, rng.randrange(1 << 24)))
            requests.append(Request(file, memory, offset))
            offset += length
        transfers = [batch.read(requests[:200]), batch.read([]), batch.read(requests[200:])]
        assert sum(transfer.result().bytes for transfer in reversed(transfers)) == sum(len(r.memory) for r in requests)
        assert all(transfer.done() for transfer in transfers)
    for request in requests:
        assert np.asarray(request.memory).tobytes() == DATA[request.offset :][: len(request.memory)]


def test_leaving_a_batch_waits_and_raises_what_nobody_asked_about(path: Path) -> None:
    memory = bytearray(len(DATA))
    with peerlane.open(path) as file:
        with pytest.raises(EOFError), peerlane.Batch() as batch:
            batch.read([Request(file, memory)])
            batch.read([Request(file, bytearray(2), len(DATA) - 1)])
        assert memory == DATA
        batch = peerlane.Batch()
        transfer = batch.read([Request(file, memory)])
        batch.close()
        with pytest.raises(peerlane.CancelledError):
            transfer.result()


def test_leaving_a_batch_that_a_failure_has_closed_raises_for_what_it_cancelled(tmp_path: Path) -> None:
    nowhere = OnlyCudaArray(np.zeros(1), data=(0, False))
    with peerlane.open(tmp_path / "f", "w") as file, pytest.raises(peerlane.CancelledError), peerlane.Batch() as batch:
        batch.write([Request(file, DATA)])
        with pytest.raises(ValueError):
            batch.write([Request(file, nowhere)])


def test_an_exit_handler_may_use_a_file(tmp_path: Path) -> None:
    program = """
        import atexit, sys
        atexit.register(lambda: file.write(b"last"))
        import peerlane
        file = peerlane.open(sys.argv[1], "w")
    """
    run(program, tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"last"


@pytest.mark.parametrize("kind", KINDS)
def test_memory_is_held_until_its_transfer_is_over_and_no_longer(path: Path, kind: str) -> None:
    with peerlane.open(path) as file, peerlane.Batch() as batch:
        memory = np.zeros(1 << 20, np.float32)
        alive, transfer = weakref.ref(memory), batch.read([Request(file, KINDS[kind](memory))])
        del memory
        gc.collect()
        assert alive() is not None
        transfer.result()
        assert alive() is None


def test_threads_share_a_file(path: Path) -> None:
    memories = [bytearray(size) for size in (1, 5000, 1 << 20, 17 << 20) * 2]
    with peerlane.open(path) as file:
        threads = [threading.Thread(target=file.read, args=(memory, i)) for i, memory in enumerate(memories)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(memory == DATA[i : i + len(memory)] for i, memory in enumerate(memories))


def test_it_says_once_why_it_is_not_peer_to_peer(path: Path) -> None:
    program = "import sys, peerlane\nfor _ in range(3): peerlane.open(sys.argv[1]).read(bytearray(9))"
    assert run(program, path).stderr == "peerlane: not peer-to-peer: the memory is the host's, not a GPU's (route host)\n"


def test_the_policy_p2p_refuses_host_memory(path: Path) -> None:
    program = """
        import sys, peerlane
        try: peerlane.open(sys.argv[1]).read(bytearray(9))
        except peerlane.NoPeerToPeerError as error: print(error)
    """
    assert "host memory" in run(program, path, PEERLANE_ROUTE="p2p").stdout


def test_the_declarations_are_those_of_the_header() -> None:
    def fields(struct: str, names: str, layout: str) -> list[str]:
        """Compares the offset of each value that a format of Python's `struct` gives."""
        offsets, at, count = [], 0, ""
        for letter in layout[1:]:
            if letter.isdigit():
                count += letter
                continue
            for _ in range(int(count or 1)):
                offsets += [at] * (letter != "x")
                at += {"x": 1, "i": 4, "I": 4, "Q": 8}[letter]
            count = ""
        pairs = zip(names.split(), offsets, strict=True)
        return [f"sizeof(struct peerlane_{struct}) == {at}", *(f"offsetof(struct peerlane_{struct}, {n}) == {o}" for n, o in pairs)]

    c, routes = _library, " ".join(f"routes[{i}]" for i in range(4))
    claims = [
        *fields("request", "file file_offset buffer buffer_offset length stream tag op flags extents extent_count", c.REQUEST.format),
        *fields("result", f"tag status sys_errno bytes {routes} reason_count cached", c.RESULT.format),
        *fields("reason", "code route bytes text", c.REASON.format),
        *fields("counters", f"requests errors cancelled {routes} cached", c.COUNTERS.format),
        f"offsetof(struct peerlane_result, reasons) == {c.REASONS_AT} && offsetof(struct peerlane_result, error) == {c.ERROR_AT}",
        *(f"PEERLANE_{name} == {value}" for name, value in vars(c).items() if type(value) is int and not name.endswith("_AT")),
    ]
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    header = Path(__file__).parents[2] / "cgo" / "peerlane.h"
    subprocess.run([os.environ.get("CC", "cc"), "-fsyntax-only", "-include", header, "-xc", "-"], input=source, text=True, check=True)


def test_habits_from_other_files_lose_no_bytes_silently(tmp_path: Path) -> None:
    with peerlane.create(tmp_path / "two") as file:
        file.write(b"header")
        with pytest.raises(ValueError, match="needs an offset"):
            file.write(b"BODY")
    assert (tmp_path / "two").read_bytes() == b"header"
    with pytest.raises(ValueError, match="discarded"), peerlane.create(tmp_path / "closed") as file:
        file.close()
