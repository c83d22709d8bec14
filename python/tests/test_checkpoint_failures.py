"""Saves that fail or replace another, and loads of damaged checkpoints."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peerlane
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint_states import assert_same, blank, noise
from peerlane.checkpoint import FileSystemReader, FileSystemWriter, _directory

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state(version: int) -> dict[str, Any]:
    return {"a": noise(300_000, seed=version), "version": version, "b": noise(200_000, seed=version)}


def save(directory: Path, version: int, **options: Any) -> None:
    dcp.save(state(version), storage_writer=FileSystemWriter(directory), **options)


def assert_holds(directory: Path, version: int) -> None:
    loaded = blank(state(version))
    dcp.load(loaded, storage_reader=dcp.FileSystemReader(directory))
    assert_same(loaded, state(version))


def failure(call: Callable[[], object]) -> BaseException:
    with pytest.raises(dcp.CheckpointException) as caught:
        call()
    error: BaseException = caught.value.failures[0][0]
    return error


@pytest.mark.parametrize("older", [FileSystemWriter, dcp.FileSystemWriter], ids=["ours", "torch"])
def test_a_save_replaces_an_older_checkpoint_and_nothing_else(tmp_path: Path, older: Any) -> None:
    dcp.save(state(1), storage_writer=older(tmp_path))
    (tmp_path / "notes.distcp").touch()
    save(tmp_path, 2)
    assert_holds(tmp_path, 2)
    assert len(os.listdir(tmp_path)) == 3 and (tmp_path / "notes.distcp").exists()


def test_overwrite_false_keeps_the_older_checkpoint(tmp_path: Path) -> None:
    dcp.save(state(1), storage_writer=FileSystemWriter(tmp_path, overwrite=False))
    assert isinstance(failure(lambda: dcp.save(state(2), storage_writer=FileSystemWriter(tmp_path, overwrite=False))), FileExistsError)
    assert_holds(tmp_path, 1)


def test_a_save_without_collectives_is_refused(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="could not appear whole"):
        save(tmp_path, 1, use_collectives=False)


def test_a_cached_plan_and_a_reused_writer_still_get_a_new_file(tmp_path: Path) -> None:
    writer, planner, names = FileSystemWriter(tmp_path), dcp.DefaultSavePlanner(enable_plan_caching=True), set()
    for version in 1, 2, 3:
        dcp.save(state(version), storage_writer=writer, planner=planner)
        assert_holds(tmp_path, version)
        names |= set(tmp_path.glob("*.distcp"))
    assert len(names) == 3


def test_a_failed_write_leaves_the_directory_as_it_was(tmp_path: Path) -> None:
    save(tmp_path, 1)
    before, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        error = failure(lambda: save(tmp_path, 2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(error, OSError) and error.errno == errno.EFBIG
    assert set(tmp_path.iterdir()) == before
    assert_holds(tmp_path, 1)


def test_a_freed_tensor_is_refused_by_name(tmp_path: Path) -> None:
    freed = torch.ones(10)
    freed.untyped_storage().resize_(0)
    assert "cannot save 'freed'" in str(failure(lambda: dcp.save({"freed": freed}, storage_writer=FileSystemWriter(tmp_path))))
    assert not os.listdir(tmp_path)


KILLED_BEFORE_EACH_PUBLISH = """
import os, pathlib, sys, peerlane, test_checkpoint_failures as tests
publish = peerlane.File.publish
def publish_or_die(file):
    global left
    left -= 1
    publish(file) if left else os.kill(os.getpid(), 9)
peerlane.File.publish = publish_or_die
for left in 1, 2:
    if not os.fork():
        tests.torch.set_num_threads(1)
        tests.save(pathlib.Path(sys.argv[1]), 2)
        os._exit(0)
    print(os.wait()[1])
"""


def test_a_killed_save_leaves_the_older_checkpoint_and_the_next_clears_up(tmp_path: Path) -> None:
    save(tmp_path, 1)
    statuses = subprocess.check_output([sys.executable, "-Wignore", "-c", KILLED_BEFORE_EACH_PUBLISH, tmp_path], cwd=Path(__file__).parent)
    assert list(map(int, statuses.split())) == [signal.SIGKILL] * 2
    assert_holds(tmp_path, 1)
    assert len(os.listdir(tmp_path)) == 3
    save(tmp_path, 3)
    assert_holds(tmp_path, 3)
    assert len(os.listdir(tmp_path)) == 2


def test_data_and_new_directories_are_durable_before_the_metadata(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    order: Any = []
    fsync, publish = os.fsync, peerlane.File.publish
    monkeypatch.setattr(os, "fsync", lambda descriptor: order.append(os.readlink(f"/proc/self/fd/{descriptor}")) or fsync(descriptor))
    monkeypatch.setattr(peerlane.File, "publish", lambda file: order.append(file.name) or publish(file))
    directory = tmp_path.resolve() / "run" / "1"
    save(directory, 1)
    assert order[-1] == str(directory / ".metadata")
    assert set(order) >= set(map(str, [*directory.iterdir(), directory.parent, directory.parent.parent]))


def test_a_save_that_another_has_overtaken_fails_and_leaves_that_one_whole(tmp_path: Path) -> None:
    class Overtaken(FileSystemWriter):
        def finish(self, metadata: Any, results: Any) -> None:
            save(tmp_path, 2)
            super().finish(metadata, results)

    assert "no other save" in str(failure(lambda: dcp.save(state(1), storage_writer=Overtaken(tmp_path))))
    assert_holds(tmp_path, 2)


def test_a_save_keeps_its_files_when_its_writer_has_begun_the_next(tmp_path: Path) -> None:
    """As with an async_save that was not waited for."""

    class Reused(FileSystemWriter):
        def finish(self, metadata: Any, results: Any) -> None:
            self.prepare_global_plan([])
            super().finish(metadata, results)

    save(tmp_path, 1)
    dcp.save(state(2), storage_writer=Reused(tmp_path))
    assert_holds(tmp_path, 2)


def load_failure(directory: Path, loaded: dict[str, Any]) -> BaseException:
    return failure(lambda: dcp.load(loaded, storage_reader=FileSystemReader(directory)))


@pytest.mark.parametrize(("damage", "kind"), [(os.unlink, FileNotFoundError), (lambda path: os.truncate(path, 1_900_000), EOFError)])
def test_a_missing_or_cut_file_is_named_before_any_tensor_changes(tmp_path: Path, damage: Any, kind: type) -> None:
    save(tmp_path, 1)
    (data,) = tmp_path.glob("*.distcp")
    damage(data)
    loaded = blank(state(1))
    error = load_failure(tmp_path, loaded)
    assert isinstance(error, kind) and str(data) in str(error)
    assert_same(loaded, blank(state(1)))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"PK\5\6", b"????"), (b"_rebuild_tensor", b"_rebuild_XXXXXX"), (b"J\x40\x0d\x03\x00", b"J\x40\x0d\x04\x00"), (b"\x80\x02c", b"\x80\x02.")],
    ids=["directory", "pickle", "size", "pickle's end"],
)
def test_a_damaged_archive_is_named_with_its_file(tmp_path: Path, old: bytes, new: bytes) -> None:
    saved = {"b": torch.ones(0x030D40)}
    dcp.save(saved, storage_writer=FileSystemWriter(tmp_path))
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes().replace(old, new))
    assert f"{data}: cannot read 'b'" in str(load_failure(tmp_path, saved))


def test_a_damaged_object_is_named_with_its_file(tmp_path: Path) -> None:
    dcp.save({"step": 1}, storage_writer=FileSystemWriter(tmp_path))
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(bytes(data.stat().st_size))
    assert f"{data}: cannot read 'step'" in str(load_failure(tmp_path, {"step": 0}))


def test_data_without_metadata_is_no_checkpoint(tmp_path: Path) -> None:
    save(tmp_path, 1)
    (tmp_path / ".metadata").unlink()
    assert "metadata" in str(load_failure(tmp_path, blank(state(1))))


def test_saves_that_finish_together_leave_a_whole_checkpoint(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    second = threading.Thread(target=save, args=(tmp_path, 2))

    def let_the_second_in(_: Path) -> None:
        if threading.current_thread() is not second:
            second.start()
            second.join(2)

    monkeypatch.setattr(_directory, "sync_ancestors", let_the_second_in)
    save(tmp_path, 1)
    second.join()
    assert_holds(tmp_path, 2)


def test_a_copy_that_is_on_its_way_to_a_pinned_tensor_comes_first(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """The imitated copy lands only when something waits for the GPU."""
    saved, loaded = torch.zeros(4), torch.zeros(4, dtype=torch.float64)
    copies = [lambda: saved.fill_(1)]
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.data_ptr() in (saved.data_ptr(), loaded.data_ptr()))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: copies and copies.pop()())
    dcp.save({"w": saved}, storage_writer=FileSystemWriter(tmp_path))
    copies[:] = [lambda: loaded.fill_(7)]
    dcp.load({"w": loaded}, storage_reader=FileSystemReader(tmp_path))
    torch.cuda.synchronize()
    assert loaded.tolist() == [1] * 4
