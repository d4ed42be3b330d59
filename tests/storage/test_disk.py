"""A `DiskStorage`'s folder, and what a full disk does."""

import contextlib
import errno
import os
import resource
import shutil

import jax
import numpy as np
import pytest

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

ROW = np.zeros(1000, np.int32)


def on_disk(path, capacity=100):
    return jxr.Stateful(jxr.fifo(capacity), ROW, storage=jxr.DiskStorage(path))


def firsts(replay):
    data = replay.contents().trim().data
    assert (data == data[:, :1]).all()
    return data[:, 0].tolist()


@contextlib.contextmanager
def files_end_at(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_second_user_is_refused_until_the_first_is_collected(tmp_path):
    first = on_disk(path := tmp_path / "new" / "rows")
    first.add(ROW + 1)
    with pytest.raises(BlockingIOError, match="Another Stateful"):
        on_disk(path)
    assert firsts(first) == [1]
    assert sum(file.stat().st_size for file in path.iterdir()) == 101 * ROW.nbytes
    del first
    assert os.listdir(path) == ["jaxreplay-storage.lock"]
    assert len(on_disk(path)) == 0


def test_leftover_columns_are_overwritten_and_other_files_are_not(tmp_path):
    (tmp_path / "jaxreplay-rows-0").write_bytes(b"x" * 10**6)
    assert not on_disk(tmp_path).pop(1).data.any()
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"'notes\.txt' is in this one"):
        on_disk(tmp_path)
    with pytest.raises(FileExistsError):
        on_disk(tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_old_user_leaves_a_folder_that_was_made_anew_alone(tmp_path):
    old = on_disk(path := tmp_path / "rows")
    shutil.rmtree(path)
    new = on_disk(path)
    del old
    assert (len(os.listdir(path)), len(new)) == (2, 0)


def test_a_disk_without_the_room_is_refused_at_the_start_and_left_clean(tmp_path):
    on_disk(tmp_path)
    with pytest.raises(OSError, match="needs 404,000 bytes"), files_end_at(10**5):
        on_disk(tmp_path)
    assert os.listdir(tmp_path) == ["jaxreplay-storage.lock"]
    assert len(on_disk(tmp_path)) == 0


def test_a_disk_that_fills_later_raises_and_loses_nothing(tmp_path):
    replay, added = on_disk(tmp_path), []
    replay.add(ROW), replay.pop(1), firsts(replay)

    def fill():
        for number in range(1, 50):
            replay.add(ROW + number)
            added.append(number)
            len(replay)  # This carries out the write.

    with files_end_at(10 * ROW.nbytes + 100):
        with pytest.raises(OSError, match=str(tmp_path)) as caught:
            fill()
        assert (caught.value.errno, firsts(replay)) == (errno.EFBIG, added)
    replay.add(ROW + 99)
    assert firsts(replay) == [*range(1, 11), 99]


def test_rows_whose_deferred_write_fails_are_kept_and_the_next_add_raises(tmp_path):
    replay = on_disk(tmp_path)
    replay.add(ROW + np.arange(20)[:, None]), replay.pop(20), firsts(replay)
    with files_end_at(25 * ROW.nbytes):
        for number in range(20):
            replay.add(ROW + number)
        assert firsts(replay) == list(range(20))
        replay.update_priorities(replay.contents().ids, 2.0)
        for _ in range(2):
            with pytest.raises(OSError, match="too large"):
                replay.add(ROW + 50)
    replay.add(ROW + 99)
    assert firsts(replay) == [*range(20), 99]


@pytest.mark.parametrize("sizes", [[0], [5000], [0, 101 * ROW.nbytes]], ids=str)
def test_a_truncated_file_raises_in_every_call_that_needs_it(sizes, tmp_path):
    replay = on_disk(tmp_path / "rows")
    ids = replay.offer(ROW + np.arange(8)[:, None]).ids
    for size in sizes:
        os.truncate(tmp_path / "rows" / "jaxreplay-rows-0", size)
    for call in (
        lambda: replay.pop(4),
        lambda: replay.sample(4, by=jxr.Uniform()),
        lambda: replay.get(ids),
        lambda: replay.offer(ROW),
        lambda: replay.update_items(ids[:1], ROW[None]),
        lambda: replay.evict(lambda row: row[0] > 0),
        lambda: replay.save(tmp_path / "saved"),
    ):
        with pytest.raises(OSError, match="was truncated"):
            call()
    assert len(replay) == 8


def in_jit(add):
    jax.jit(lambda: add(1))()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jxr.DiskStorage(""), "must name a folder"),
        (lambda: on_disk("s3://bucket/rows"), "not a local path"),
        (lambda: jxr.HostStorage("zstd"), "compress must be"),
        (lambda: jxr.Stateful(jxr.fifo(1), 0, storage=jxr.HostStorage), "storage must be"),
        (jax.jit(lambda: jxr.Stateful(jxr.fifo(1), 0)), "traced code"),
        (
            lambda: in_jit(jxr.Stateful(jxr.fifo(1), 0, storage=jxr.HostStorage()).add),
            "traced code",
        ),
    ],
)
def test_a_misused_storage_names_the_mistake(call, message):
    with pytest.raises(ValueError, match=message):
        call()
