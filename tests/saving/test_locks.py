"""Saves that overlap, on file systems with locks and without, and syncing on macOS."""

import errno
import fcntl
import os
import stat
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from helpers import filled, held

import jaxreplay as jxr
from jaxreplay.saving import _folder

pytestmark = pytest.mark.usefixtures("quick_compile")

BUFFER = jxr.fifo(3)


def save(path, item):
    jxr.save(path, BUFFER, filled(BUFFER, [item]))


def loaded(path):
    return held(BUFFER, jxr.load(path, BUFFER, 0))


def test_the_lock_is_on_a_file_that_is_open_as_nfs_needs(tmp_path, monkeypatch):
    def flock(file, operation):
        writable = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        seen.append((operation, stat.S_ISREG(os.fstat(file.fileno()).st_mode), writable))

    seen = []
    monkeypatch.setattr(fcntl, "flock", flock)
    save(tmp_path, 1), loaded(tmp_path)
    assert seen[::2] == [(fcntl.LOCK_EX, True, True), (fcntl.LOCK_SH, True, False)]


def test_a_save_waits_for_a_load(tmp_path):
    save(tmp_path, 1)
    with ThreadPoolExecutor(1) as threads, _folder.opened(tmp_path):
        assert wait([threads.submit(save, tmp_path, 2)], timeout=0.5).not_done
        assert loaded(tmp_path) == [1]
    assert loaded(tmp_path) == [2]


@pytest.mark.parametrize(
    ("owner", "step", "turn"),
    [(os, "replace", 0), (_folder, "_checksums", 0), (_folder._arrays, "write", 0)]
    + [(os, "listdir", turn) for turn in range(4)]
    + [(_folder, "_current_subfolder", turn) for turn in range(2)]
    + [(_folder.shutil, "rmtree", 0)],
)
def test_without_locks_a_whole_save_within_another_leaves_one_of_them(
    tmp_path, monkeypatch, owner, step, turn
):
    def with_another_save(*args, **options):
        calls.append(step)
        if len(calls) == turn + 1:
            save(tmp_path, 3)
        return usual(*args, **options)

    save(tmp_path, 1)
    usual, calls, failure = getattr(owner, step), [], None
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(owner, step, with_another_save)
    try:
        save(tmp_path, 2)
    except OSError as error:
        failure = str(error)
    assert len(calls) > turn
    assert loaded(tmp_path) in ([[3]] if failure else [[2], [3]])
    assert "Another save" in (failure or "Another save")


def test_without_locks_a_save_that_only_began_spoils_no_checkpoint(tmp_path, monkeypatch):
    def replace(*args):
        _folder._delete_unused(tmp_path)  # As another save does first.
        usual(*args)

    save(tmp_path, 1)
    usual = os.replace
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="Another save"):
        save(tmp_path, 2)
    assert loaded(tmp_path) == [1]


@pytest.mark.parametrize("supported", [True, False])
def test_macos_gets_a_full_sync_wherever_another_system_gets_fsync(
    tmp_path, monkeypatch, supported
):
    def syncs(folder):
        plain.clear(), full.clear()
        save(folder / "checkpoint", 1)
        with jxr.Journal(folder / "journal") as journal:
            journal.append(BUFFER, filled(BUFFER, [1]))
        return len(plain), len(full)

    def control(_, command):
        full.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "Not supported")

    plain, full = [], []
    monkeypatch.setattr(os, "fsync", plain.append)
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    needed, _ = syncs(tmp_path / "linux")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    assert syncs(tmp_path / "macos") == (0 if supported else needed, needed)
    assert set(full) == {51}
