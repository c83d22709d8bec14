"""Ctrl-C, forks, and saves that are cut short."""

from pathlib import Path

import pytest
from processes import run
from samples import save_sharded


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory: Path = tmp_path_factory.mktemp("model")
    save_sharded(directory, shards=2, each=4)
    return directory


def test_ctrl_c_cancels_a_read_and_nothing_lands_afterwards(tmp_path: Path) -> None:
    """The read is of 16 TiB of holes, so only the signal ends it. Another thread sends that, which needs the GIL."""
    program = """
        import os, signal, sys, threading, time, peerlane
        memory = bytearray(b"x" * (256 << 20))
        def interrupt():
            while memory[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open(sys.argv[1], "wb") as plain:
            plain.truncate(len(memory))
        file = peerlane.open(sys.argv[1])
        try:
            threading.Thread(target=interrupt).start()
            peerlane.read([peerlane.Request(file, memory)] * (1 << 16))
        except KeyboardInterrupt:
            memory[::4096] = b"y" * (len(memory) // 4096)
            totals = peerlane.counters()[0]
            time.sleep(0.2)
            print(totals.requests, totals.cancelled > 0, set(memory[::4096]) == set(b"y"))
    """
    assert run(program, tmp_path / "holes").stdout == "65536 True True\n"


def test_ctrl_c_at_any_line_frees_no_memory_under_a_read(model: Path, tmp_path: Path) -> None:
    """Each run is interrupted one line later. The library's calls are watched, to know when a device may be at work."""
    program = """
        import gc, itertools, os, sys, weakref, torch, peerlane, peerlane.safetensors as ours
        from peerlane._library import RESULT, library
        want, saved = ours.load_file(sys.argv[1]), sys.argv[2]
        fresh, busy, faults = [], {}, []
        empty, submit, wait, close = torch.empty, library.peerlane_batch_submit, library.peerlane_batch_wait, library.peerlane_batch_close

        def watched_empty(*arguments, **options):
            fresh.append(weakref.ref((tensor := empty(*arguments, **options)).untyped_storage()))
            return tensor
        def watched_submit(batch, requests, count):
            tag = int.from_bytes(requests[48:56], "little")
            busy[batch, tag] = [count, [storage for storage in fresh if storage() is not None and storage().device.type == "cpu"]]
            fresh.clear()
            return submit(batch, requests, count)
        def check():
            faults.extend(key for key, (left, storages) in busy.items() if left and any(s() is None for s in storages))
        def watched_wait(batch, results, room, count, timeout):
            check()
            status = wait(batch, results, room, count, timeout)
            for i in range(count.value):
                busy[batch, RESULT.unpack_from(results, i * RESULT.size)[0]][0] -= 1
            return status
        def watched_close(batch):
            check()
            for key in [key for key in busy if key[0] == batch]:
                del busy[key]
            return close(batch)
        torch.empty, library.peerlane_batch_submit = watched_empty, watched_submit
        library.peerlane_batch_wait, library.peerlane_batch_close = watched_wait, watched_close

        def interrupted(work, at):
            lines = itertools.count()
            def trace(frame, event, _):
                if "/peerlane/" in frame.f_code.co_filename and not frame.f_code.co_filename.endswith(("_format.py", "_model.py")):
                    if event == "line" and next(lines) == at:
                        raise KeyboardInterrupt
                    return trace
            sys.settrace(trace)
            try:
                work()
            except KeyboardInterrupt:
                pass
            sys.settrace(None)
            return next(lines) > at

        sys.unraisablehook = lambda _: None
        gc.freeze()
        def read_and_forget():
            with peerlane.open(sys.argv[1] + "/model-00001-of-00002.safetensors") as file, peerlane.Batch() as batch:
                batch.read([peerlane.Request(file, torch.empty(100), at) for at in (0, 9)])
        for work in read_and_forget, lambda: ours.load_file(sys.argv[1]):
            for at in itertools.count():
                if not interrupted(work, at):
                    break
                gc.collect()
                check()
                fresh.clear()
            print(at > 100, faults)
        whole = ours.save(want)
        for at in itertools.count(0, 7):
            with open(saved, "wb") as old:
                old.write(b"old")
            more = interrupted(lambda: ours.save_file(want, saved), at)
            assert open(saved, "rb").read() in (b"old", whole) and os.listdir(os.path.dirname(saved)) == ["saved"]
            if not more:
                break
        print(at > 100, open(saved, "rb").read() == whole)
    """
    assert run(program, model, tmp_path / "saved").stdout == "True []\nTrue []\nTrue True\n"


def test_a_save_that_fails_or_is_killed_leaves_the_old_file(tmp_path: Path) -> None:
    program = """
        import os, resource, signal, sys, torch, peerlane, peerlane.safetensors as ours
        tensors = {"t": torch.ones(1 << 20)}
        if not os.fork():
            peerlane.File.publish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            ours.save_file(tensors, sys.argv[1])
            os._exit(0)
        print(os.wait()[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try: ours.save_file(tensors, sys.argv[1])
        except OSError as error: print(os.strerror(error.errno))
    """
    (tmp_path / "f").write_bytes(b"old")
    assert run(program, tmp_path / "f").stdout == "9\nFile too large\n"
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("f", b"old")]


def test_dataloader_workers(model: Path, tmp_path: Path) -> None:
    (tmp_path / "rows.py").write_text(
        "import peerlane.safetensors as ours\n"
        "class Rows:\n"
        "    def __init__(self, path): self.path = path\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, i): return ours.safe_open(self.path).get_slice('layers.0.0')[i]\n"
    )
    program = """
        import sys, torch, safetensors.torch, peerlane, peerlane.safetensors as ours
        sys.path.append(sys.argv[2])
        from rows import Rows
        want = safetensors.torch.load_file(sys.argv[1])["layers.0.0"].view(torch.int16)
        def works(dataset, method, workers):
            loader = torch.utils.data.DataLoader(dataset, 2, num_workers=workers, multiprocessing_context=method)
            return torch.equal(torch.cat(list(loader)).view(torch.int16), want)

        class Opened(Rows):
            lazy = ours.safe_open(sys.argv[1]).get_slice("layers.0.0")
            def __getitem__(self, i): return self.lazy[i]
        print(works(Rows(sys.argv[1]), "fork", 2), works(Opened(None), "fork", 2))
        Opened.lazy[0]
        for dataset in Rows(sys.argv[1]), Opened(None):
            try: works(dataset, "fork", 1)
            except peerlane.ForkedError as error: print("'spawn'" in str(error))
        print(works(Rows(sys.argv[1]), "spawn", 1))
    """
    assert run(program, min(model.glob("*.safetensors")), tmp_path).stdout == "True True\nTrue\nTrue\nTrue\n"


def test_a_child_forked_during_transfers_is_refused_and_exits(model: Path) -> None:
    program = """
        import os, sys, threading, peerlane
        file, batch, stop = peerlane.open(sys.argv[1]), peerlane.Batch(), threading.Event()
        transfer = batch.read([peerlane.Request(file, bytearray(100))])
        def keep_reading():
            while not stop.is_set():
                peerlane.read([peerlane.Request(file, bytearray(100))] * 2)
        (thread := threading.Thread(target=keep_reading)).start()
        for call in [transfer.result, file.size, peerlane.Batch, peerlane.counters, lambda: file.read(bytearray(1))] * 4:
            if not os.fork():
                try: call()
                except peerlane.ForkedError: sys.exit(7)
                sys.exit(0)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        stop.set()
        print(transfer.result().bytes)
    """
    assert run(program, min(model.glob("*.safetensors"))).stdout == "100\n"
