"""peerlane.safetensors gives what the real library gives."""

import gc
import glob
import json
import os
import random
import resource
import shutil
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peerlane
import peerlane.safetensors as ours
import pytest
import safetensors
import safetensors.torch as theirs
import torch
from samples import (
    DTYPE_NAMES,
    Tensors,
    assert_own_storage,
    assert_same,
    noise,
    pad_header,
    random_index,
    random_shape,
    save_sharded,
)

their_open: Any = safetensors.safe_open


def bytes_read() -> int:
    return sum(peerlane.counters()[0].routes.values())


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Tensors]:
    directory = tmp_path_factory.mktemp("model")
    return directory, save_sharded(directory)


@pytest.mark.parametrize("metadata", [None, {}, {'é"\n\x7f\x01': "😀\\"}])
def test_round_trips_of_every_dtype(tmp_path: Path, metadata: dict[str, str] | None) -> None:
    shapes = (), (0,), (3, 0, 2), (1,), (5, 7), (2, 3, 1001)
    tensors = {
        f"{name} ü{shape}": noise(shape, getattr(torch, name)) for name in DTYPE_NAMES for shape in shapes if shape or "float4" not in name
    }
    theirs.save_file(tensors, tmp_path / "theirs", metadata)
    ours.save_file(tensors, tmp_path / "ours", metadata)
    data = (tmp_path / "theirs").read_bytes()
    assert (tmp_path / "ours").read_bytes() == data == ours.save(tensors, metadata)
    assert_same(theirs.load_file(tmp_path / "ours"), tensors)

    with ours.safe_open(tmp_path / "theirs", "pt") as mine, their_open(tmp_path / "theirs", "pt") as real:
        assert (mine.keys(), mine.metadata()) == (real.keys(), real.metadata())
        # The library leaves the order of empty tensors to chance.
        assert [n for n in mine.offset_keys() if tensors[n].numel()] == [n for n in real.offset_keys() if tensors[n].numel()]
        for name in tensors:
            a, b = mine.get_slice(name), real.get_slice(name)
            assert (a.get_dtype(), a.get_shape()) == (b.get_dtype(), b.get_shape())
        singly = {name: mine.get_tensor(name) for name in tensors}
        for loaded in singly, mine.get_tensors(), ours.load_file(tmp_path / "theirs"), ours.load(data):
            assert_same(loaded, tensors)
            assert_own_storage(loaded)
        for name, tensor in tensors.items():
            if tensor.dim() == 3:
                assert_same({name: mine.get_slice(name)[1:, :, ::3]}, {name: tensor[1:, :, ::3]})


def test_a_file_without_tensors(tmp_path: Path) -> None:
    ours.save_file({}, tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == theirs.save({})
    assert ours.load_file(tmp_path / "f", progress=True) == {}


@pytest.mark.parametrize("spaces", [0, 1, 4091])
def test_large_and_many_tensors_cold_and_warm_behind_any_header(tmp_path: Path, spaces: int) -> None:
    tensors = {f"t{i}": noise((i % 70, 33), torch.int16, i) for i in range(1500)} | {"large": noise((3, 3_000_001))}
    path, size = tmp_path / "f", sum(t.nbytes for t in tensors.values())
    ours.save_file(tensors, path)
    assert path.read_bytes() == theirs.save(tensors)
    pad_header(path, spaces)
    cached = peerlane.counters()[0].cached
    assert_same(ours.load_file(path), tensors)
    assert size / 2 < peerlane.counters()[0].cached - cached <= size
    evict(path)
    assert_same(ours.load_file(path), tensors)


@pytest.mark.parametrize("seed", range(40))
def test_slices(tmp_path: Path, seed: int) -> None:
    rng, path = random.Random(seed), tmp_path / "f"
    shape = random_shape(rng)
    dtype = rng.choice((torch.uint8, torch.bfloat16, torch.float32, torch.complex64))
    theirs.save_file({"t": noise(shape, dtype), "before": noise((3,), torch.int64)}, path)
    with their_open(path, "pt") as real:
        wanted = [(index, real.get_slice("t")[index].clone()) for index in (random_index(rng, shape) for _ in range(10))]
    pad_header(path, rng.randrange(8))
    evict(path)
    with ours.safe_open(path, "pt") as mine:
        for index, want in wanted:
            got = {f"{shape}[{index}]": mine.get_slice("t")[index]}
            assert_same(got, dict.fromkeys(got, want))
            assert_own_storage(got)
            # Into every other element of a tensor, whose other elements must stay.
            around = torch.zeros((*want.shape, 2), dtype=dtype)
            ours.load_into({"t": around[..., 1]}, path, slices={"t": (index,) if index is None else index})
            assert_same({"in": around[..., 1], "out": around[..., 0]}, {"in": want, "out": torch.zeros_like(want)})


@pytest.mark.parametrize("index", [[], [1, 0], torch.tensor(1), (0, torch.tensor([2, 2])), True, 5, slice(None, None, -1), (0, 0, 0, 0), 1.5])
def test_other_indexes_and_bad_ones(tmp_path: Path, index: Any) -> None:
    tensor = noise((2, 3, 4))
    theirs.save_file({"t": tensor}, tmp_path / "f")
    with ours.safe_open(tmp_path / "f", "pt") as file:
        lazy = file.get_slice("t")
    try:
        want = tensor[index]
    except (IndexError, ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            lazy[index]
    else:
        assert_same({"t": lazy[index]}, {"t": want})


@pytest.mark.parametrize("dimension", [0, 1])
def test_a_rank_reads_only_its_slice(tmp_path: Path, dimension: int) -> None:
    tensors = {"a": noise((2000, 1024)), "b": noise((64, 40_000), torch.bfloat16)}
    theirs.save_file(tensors | {"unwanted": noise((999,))}, tmp_path / "f")
    for rank in range(4):
        want = {name: tensor.chunk(4, dimension)[rank] for name, tensor in tensors.items()}
        cuts = {name: slice(rank * t.shape[dimension], (rank + 1) * t.shape[dimension]) for name, t in want.items()}
        before = bytes_read()
        got = ours.load_file(tmp_path / "f", names=tensors, slices={n: (slice(None),) * dimension + (cut,) for n, cut in cuts.items()})
        assert bytes_read() - before == sum(t.nbytes for t in want.values())
        assert_same(got, want)


def test_each_way_of_naming_a_model(model: tuple[Path, Tensors], tmp_path: Path) -> None:
    directory, tensors = model
    shards = sorted(directory.glob("*.safetensors"))
    sources: list[Any] = [directory, f"{directory}/", directory / "model.safetensors.index.json", shards]
    for source in sources:
        assert_same(ours.load_file(source), tensors)
    shutil.copy(shards[0], tmp_path / "adapter_model.safetensors")
    assert_same(ours.load_file(tmp_path), theirs.load_file(shards[0]))


def test_hundreds_of_shards_fit_the_usual_limit_on_descriptors(tmp_path: Path) -> None:
    tensors = {f"{i}": noise((i,)) for i in range(700)}
    for name, tensor in tensors.items():
        theirs.save_file({name: tensor}, tmp_path / name)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        for _ in range(2):
            assert_same(ours.load_file(list(tmp_path.iterdir())), tensors)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_links_to_blobs_on_two_file_systems(model: tuple[Path, Tensors], tmp_path: Path) -> None:
    directory, tensors = model
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        for path in directory.iterdir():
            (tmp_path / path.name).symlink_to(shutil.copy(path, other) if "00002" in path.name else path)
        assert_same(ours.load_file(tmp_path), tensors)


def test_the_index_decides_between_copies_and_hides_no_tensor(tmp_path: Path) -> None:
    theirs.save_file({"a": torch.ones(1), "b": torch.ones(1), "unlisted": torch.ones(1)}, tmp_path / "1")
    theirs.save_file({"b": torch.zeros(1)}, tmp_path / "2")
    (tmp_path / "x.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "./1", "b": "2"}}), encoding="utf-8-sig")
    assert_same(ours.load_file(tmp_path), {"a": torch.ones(1), "b": torch.zeros(1), "unlisted": torch.ones(1)})


def test_the_bar_shows_for_a_model_on_a_terminal(model: tuple[Path, Tensors], capsys: Any, monkeypatch: pytest.MonkeyPatch) -> None:
    ours.load_file(model[0])
    assert "loading" not in capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ours.load_file(next(model[0].glob("*.safetensors")))
    ours.load_file(model[0], progress=False)
    assert capsys.readouterr().err == ""
    ours.load_file(model[0])
    last = capsys.readouterr().err.split("\r")[-1]
    assert last.startswith("loading [===") and "100%" in last and last.endswith("GB/s\n")


@pytest.mark.parametrize("read_ahead", [0, 1 << 20, None])
def test_the_iterator_reads_ahead_no_further_than_it_may(model: tuple[Path, Tensors], read_ahead: int | None) -> None:
    directory, tensors = model
    before, handed, names = bytes_read(), 0, []
    alive: list[weakref.ref[torch.Tensor]] = []
    for name, tensor in ours.iter_tensors(directory, read_ahead=read_ahead):
        assert_same({name: tensor}, {name: tensors[name]})
        assert bytes_read() - before - handed <= max(32 << 20 if read_ahead is None else read_ahead, tensor.nbytes)
        assert not any(earlier() is not None for earlier in alive)
        handed += tensor.nbytes
        names.append(name)
        alive.append(weakref.ref(tensor))
    assert sorted(names) == sorted(tensors)


def test_an_abandoned_iterator_lets_go_at_once(model: tuple[Path, Tensors]) -> None:
    def open_shards() -> list[str]:
        return [name for name in glob.glob("/proc/self/fd/*") if os.path.realpath(name).startswith(os.path.realpath(model[0]))]

    gc.collect()
    gc.disable()
    try:
        for _ in ours.iter_tensors(model[0], read_ahead=1 << 20):
            assert open_shards()
            break
        assert not open_shards()
    finally:
        gc.enable()


def test_loading_into_tensors_of_any_dtype_and_layout(tmp_path: Path) -> None:
    source = torch.randn(1500, 1000)
    targets = {
        "same": torch.nn.Parameter(torch.zeros(1500, 1000)),
        "half": torch.zeros(1500, 1000, dtype=torch.bfloat16),
        "transposed": torch.zeros(1000, 1500).T,
        "fused": torch.zeros(3000, 1000)[1500:],
    }
    theirs.save_file({name: source.clone() for name in [*targets, "unwanted"]}, tmp_path / "f")
    stale = (targets["same"] ** 2).sum()
    ours.load_into(targets, tmp_path / "f")
    assert_same(targets, {name: source.to(target.dtype) for name, target in targets.items()})
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.backward(stale)


def test_nothing_changes_unless_every_target_fits(tmp_path: Path) -> None:
    theirs.save_file({"a": torch.ones(2), "b": torch.ones(2, 3)}, tmp_path / "f")
    a = torch.zeros(2)
    for name, target, message in (
        ("b", torch.zeros(3, 2), r"'b': its shape is \[3, 2\], and .*/f gives \[2, 3\]"),
        ("b", torch.zeros(2, 3, device="meta"), "meta device"),
        ("b", torch.zeros(3).expand(2, 3), "expanded"),
        ("c", torch.zeros(1), "/f: there is no tensor 'c'"),
    ):
        with pytest.raises(ValueError, match=message):
            ours.load_into({"a": a, name: target}, tmp_path / "f")
        assert not a.any()


def tied(seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 50))
    module[2].weight = module[0].weight
    return module


def test_modules_with_tied_weights(tmp_path: Path) -> None:
    ours.save_model(tied(1), tmp_path / "ours")
    theirs.save_model(tied(1), str(tmp_path / "theirs"))
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    module = tied(2)
    assert ours.load_model(module, tmp_path / "theirs") == (set(), [])
    assert_same(module.state_dict(), tied(1).state_dict())

    state = {name: tensor.double() for name, tensor in tied(3).state_dict().items() if name not in ("0.weight", "2.bias")}
    theirs.save_file(state | {"extra": torch.ones(1)}, tmp_path / "other")
    mine, real = tied(4), tied(4)
    outcome: object = theirs.load_model(real, tmp_path / "other", strict=False)
    assert ours.load_model(mine, tmp_path / "other", strict=False) == outcome
    assert_same(mine.state_dict(), real.state_dict())
    with pytest.raises(RuntimeError, match=r"missing \['2.bias'\], unexpected \['extra'\]"):
        ours.load_model(mine, tmp_path / "other")


@pytest.mark.parametrize("way", ["hook", "_load_from_state_dict", "load_state_dict"])
def test_a_module_that_changes_what_it_loads_sees_the_files_own_tensors(tmp_path: Path, way: str) -> None:
    def change(state: Tensors, prefix: str) -> None:
        weight, bias = state[prefix + "weight"], state[prefix + "bias"]
        state[prefix + "weight"], state[prefix + "bias"] = bias / 4 if bias.dtype == torch.int8 else bias, weight

    def module() -> torch.nn.Module:
        whole = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.LayerNorm(3))
        if way == "hook":
            whole[1].register_load_state_dict_pre_hook(lambda _, state, prefix, *__: change(state, prefix))
            return whole
        owner = whole if way == "load_state_dict" else whole[1]
        usual = getattr(owner, way)

        def changing(state: Tensors, *arguments: Any, **options: Any) -> Any:
            change(state := dict(state), "1.")
            return usual(state, *arguments, **options)

        setattr(owner, way, changing)
        return whole

    state = {name: torch.randn(3) for name in ("0.weight", "0.bias", "1.weight")}
    theirs.save_file(state | {"1.bias": torch.tensor([1, 2, 3], dtype=torch.int8)}, tmp_path / "f")
    mine, real = module(), module()
    ours.load_model(mine, tmp_path / "f")
    theirs.load_model(real, tmp_path / "f")
    assert_same(mine.state_dict(), real.state_dict())


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path: Path) -> None:
    (tmp_path / "f").write_bytes(b"old")
    base = torch.zeros(4, 4)
    cases: list[tuple[Any, Any, str]] = [
        ({"t": base.T}, None, "'t': it is not contiguous"),
        ({"a": base, "b": base[1]}, None, r"share memory.*\['a', 'b'\]"),
        ({"t": base.to_sparse()}, None, "sparse"),
        ({"t": base.to("meta")}, None, "meta device"),
        ({"t": base.to(torch.complex128)}, None, "which the format does not have"),
        ({"t": 1}, None, "type int"),
        ({"__metadata__": base}, None, "does not allow that name"),
        ({"t": base}, {"step": 1}, "strings to strings"),
        ({"t": base}, {"x": "x" * 100_000_000}, "past the format's limit"),
    ]
    for tensors, metadata, message in cases:
        with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
            ours.save_file(tensors, tmp_path / "f", metadata)
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("f", b"old")]


def test_views_that_do_not_overlap_and_lazy_conjugates_are_saved_by_value(tmp_path: Path) -> None:
    base = torch.randn(4, 4, dtype=torch.complex64)
    ours.save_file({"a": base[2:], "b": base[:2].conj()}, tmp_path / "f")
    assert_same(theirs.load_file(tmp_path / "f"), {"a": base[2:], "b": base[:2].conj().resolve_conj()})


def test_an_open_file_serves_threads_and_outlasts_its_name(tmp_path: Path) -> None:
    tensors = {str(i): noise((1000, i)) for i in range(50)}
    theirs.save_file(tensors, tmp_path / "f")
    with ours.safe_open(tmp_path / "f", framework="pt", device="cpu") as file, ThreadPoolExecutor(4) as pool:
        ours.save_file({"other": noise((2_000_000,))}, tmp_path / "f")
        assert_same(dict(zip(tensors, pool.map(file.get_tensor, tensors))), tensors)
        with pytest.raises(ours.SafetensorError, match="/f: there is no tensor 'other'"):
            file.get_tensor("other")
    with pytest.raises(ours.SafetensorError, match="closed"):
        file.keys()


def test_a_device_that_drives_cannot_reach(model: tuple[Path, Tensors]) -> None:
    got = ours.load_file(model[0], "meta")
    assert {n: (t.shape, t.device.type) for n, t in got.items()} == {n: (t.shape, "meta") for n, t in model[1].items()}


def test_one_file_beats_a_stale_index(tmp_path: Path) -> None:
    theirs.save_file({"w": torch.zeros(3)}, tmp_path / "model-00001-of-00001.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "model-00001-of-00001.safetensors"}}))
    theirs.save_file({"w": torch.ones(3)}, tmp_path / "model.safetensors")
    assert ours.load_file(tmp_path)["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("library", [ours, theirs])
def test_saving_over_a_link_leaves_its_target(tmp_path: Path, library: Any) -> None:
    theirs.save_file({"old": torch.zeros(3)}, tmp_path / "blob")
    (tmp_path / "link").symlink_to("blob")
    library.save_file({"new": torch.ones(3)}, tmp_path / "link")
    assert {path.name: list(theirs.load_file(path)) for path in tmp_path.iterdir()} == {"blob": ["old"], "link": ["new"]}


def test_a_module_without_memory_is_refused(tmp_path: Path) -> None:
    ours.save_model(torch.nn.Linear(3, 3), tmp_path / "m")
    with pytest.raises(ValueError, match="meta device"):
        ours.load_model(torch.nn.Linear(3, 3, device="meta"), tmp_path / "m")
