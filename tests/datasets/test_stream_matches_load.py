"""A stream gives what `load` gives, in parts, and holds only a few at a time."""

import gc
import re
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tqdm
from helpers import bits, slow_but
from table_files import write

import jaxreplay as jxr
from jaxreplay import datasets
from jaxreplay.datasets import _fill
from jaxreplay.datasets._files import delimited, row_reader
from jaxreplay.datasets._formats import table

pytestmark = pytest.mark.usefixtures("quick_compile")

KINDS = ["h5", "npz", "parquet", "csv", "minari"]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """Of sizes that divide neither each other nor an episode."""
    monkeypatch.setattr(table, "_BLOCK_VALUES", 16 * 9)
    monkeypatch.setattr(row_reader, "_BLOCK_BYTES", 40)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(_fill, "_MAX_STREAMED_ROWS", 11)


def columns(rows=60, width=2, length=4):
    row = np.arange(rows)
    return {
        "obs": np.repeat(np.float32(row)[:, None], width, axis=1),
        "action": row % 3,
        "reward": np.float32(row),
        "terminated": row % (2 * length) == length - 1,
        "truncated": row % (2 * length) == 2 * length - 1,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_streams_parts_are_whole_episodes_and_together_the_log(tmp_path, kind):
    whole = datasets.Episodes.from_arrays(**columns())
    stream = datasets.Stream(path := write(tmp_path / f"log.{kind}", columns()))
    parts = [part.steps for part in stream]
    assert len(parts) >= 5
    assert all(steps.terminated[-1] or steps.truncated[-1] for steps in parts)
    joined = jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)
    assert bits(joined) == bits(datasets.load(path).steps) == bits(whole.steps)
    assert stream.summary() == whole.summary()


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_bad_value_in_a_late_part_is_named_by_its_place_in_the_file(tmp_path, kind):
    (logged := columns())["obs"][41, 1] = np.inf
    place = "line 43: obs_1" if kind == "csv" else "obs[41, 1]"
    with pytest.raises(ValueError, match=re.escape(f"log.{kind}: {place} is inf")):
        datasets.load(write(tmp_path / f"log.{kind}", logged))


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux's list of open files")
@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("fault", ["is inf", "first.h5 has", "the buffer has 8"])
def test_an_error_that_is_kept_as_in_a_notebook_leaves_no_file_open(tmp_path, kind, fault):
    logged, first = columns(), columns()
    if fault == "is inf":
        logged["obs"][41, 1] = np.inf
    if "first" in fault:
        first["action"] = np.float32(first["obs"])
    paths = [write(tmp_path / "first.h5", first), write(tmp_path / f"log.{kind}", logged)]
    stream = datasets.Stream(paths if "first" in fault else paths[1])
    replay = jxr.Stateful(jxr.uniform(8), stream.example)
    with pytest.raises(ValueError, match=fault) as kept:
        stream.fill(replay) if "buffer" in fault else stream.summary()
    assert not {link.resolve() for link in Path("/proc/self/fd").iterdir()} & {*paths}, kept


BUFFERS = {
    "flat": jxr.uniform(53),
    "trajectory": jxr.TrajectoryBuffer(53 + 15),
    "sequence": jxr.SequenceBuffer(53, length=2),
}


@pytest.mark.parametrize("name", slow_but(list(BUFFERS), "flat"))
def test_a_stream_fills_disk_storage_in_just_the_capacity_that_its_summary_asks(tmp_path, name):
    stream = datasets.Stream(write(tmp_path / "log.h5", columns()))
    assert (stream.summary()["transitions"], stream.summary()["episodes"]) == (53, 15)
    replay = jxr.Stateful(BUFFERS[name], stream.example, storage=jxr.DiskStorage(tmp_path / "rows"))
    stored = datasets.Episodes.from_buffer(stream.fill(replay))
    assert bits(stored.steps) == bits(datasets.Episodes.from_arrays(**columns()).steps)


def test_a_stream_fills_one_source_of_a_mix(tmp_path):
    stream = datasets.Stream(write(tmp_path / "log.h5", columns()))
    mixed = jxr.Mixed([jxr.uniform(4), BUFFERS["flat"]])
    replay = jxr.Stateful(mixed, (stream.example,) * 2, storage=jxr.HostStorage())
    replay.add(stream.example)
    stored = stream.fill(replay, source=1).contents(source=1).data
    assert bits(stored) == bits(datasets.Episodes.from_arrays(**columns()).steps)


def test_a_stream_that_outgrows_the_buffer_raises_before_a_step_is_displaced(tmp_path):
    stream = datasets.Stream(write(tmp_path / "log.h5", columns(rows=80)))
    replay = jxr.Stateful(BUFFERS["flat"], stream.example)
    with pytest.raises(ValueError, match="but the buffer has 53"):
        stream.fill(replay)
    assert replay.stats().displaced == 0
    newest = stream.fill(jxr.Stateful(BUFFERS["flat"], stream.example), allow_loss=True)
    assert newest.contents().data.obs[-1, 0] == 78


@pytest.mark.parametrize("kind", slow_but(["h5", "npz", "parquet", "minari"], "npz"))
def test_a_stream_holds_only_a_small_share_of_the_data_in_memory(tmp_path, kind):
    logged = columns(rows=8000, width=512, length=40)
    stream = datasets.Stream(write(tmp_path / f"log.{kind}", logged))
    assert stream.example.obs.shape == (512,)  # Its imports do not count.
    gc.collect()
    before = pa.total_allocated_bytes()  # What other tests still hold.
    tracemalloc.start()
    try:
        most_in_arrow = max(pa.total_allocated_bytes() for _ in stream) - before
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + most_in_arrow < logged["obs"].nbytes / 4


def test_a_long_load_shows_its_progress(tmp_path, monkeypatch, capsys):
    path = write(tmp_path / "log.npz", columns())
    datasets.load(path)
    assert not capsys.readouterr().err
    bar, at_once = tqdm.tqdm, {"delay": 0, "mininterval": 0, "miniters": 1}
    monkeypatch.setattr(tqdm, "tqdm", lambda *args, **options: bar(*args, **options | at_once))
    datasets.load(path)
    assert "60/60" in capsys.readouterr().err
