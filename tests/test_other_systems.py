"""Files on systems other than Linux, which these tests imitate by taking features away."""

import errno
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import filled, held

import jaxreplay as jxr
from jaxreplay import datasets
from jaxreplay_agents import load_policy
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile")

BUFFER = jxr.fifo(3)
SHORT_RUN = ["train", "--steps", "1600", "--out", "run"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_fcntl(monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)


@pytest.fixture
def windows(monkeypatch):
    """It also has no reads by offset, opens no folder, and syncs only a file open for writing."""
    import fcntl

    usual_open, usual_fsync = os.open, os.fsync

    def open_file(path, flags, *args, **options):
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("jaxreplay")
        if is_ours and os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return usual_open(path, flags, *args, **options)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        assert stat.S_ISREG(os.fstat(descriptor).st_mode)
        usual_fsync(descriptor)

    monkeypatch.setitem(sys.modules, "fcntl", None)
    # An older tqdm takes this for Linux, and would ask `fcntl` for the terminal's size.
    monkeypatch.setattr("tqdm.utils._screen_shape_linux", lambda _: (80, 24), raising=False)
    monkeypatch.setattr(os, "open", open_file)
    monkeypatch.setattr(os, "fsync", fsync)
    for name in ("pread", "preadv", "pwrite", "posix_fallocate", "fchmod"):
        monkeypatch.delattr(os, name, raising=False)


def free_bytes(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def episodes():
    steps = np.arange(6.0)
    return datasets.Episodes.from_arrays(
        obs=steps[:, None], action=steps, reward=steps, terminated=steps % 3 == 2
    )


@pytest.mark.usefixtures("windows")
def test_on_windows_checkpoints_and_data_sets_are_saved_and_load():
    for item in (1, 2):
        jxr.save("checkpoint", BUFFER, filled(BUFFER, [item]))
    assert held(BUFFER, jxr.load("checkpoint", BUFFER, 0)) == [2]
    episodes().save("log")
    assert datasets.load("log").returns.tolist() == [3, 12]


@pytest.mark.usefixtures("windows")
def test_on_windows_journals_and_disk_storage_are_refused_before_anything_is_written():
    with pytest.raises(OSError, match="A Journal needs a POSIX system"):
        jxr.Journal("journal")
    with pytest.raises(OSError, match="DiskStorage needs a POSIX system"):
        jxr.Stateful(BUFFER, 0, storage=jxr.DiskStorage("rows"))
    assert os.listdir() == []


@pytest.mark.usefixtures("no_fcntl")
def test_without_fcntl_alone_a_journal_and_disk_storage_work():
    with jxr.Journal("journal") as journal:
        journal.append(BUFFER, filled(BUFFER, [5]))
        assert held(BUFFER, journal.restore(BUFFER, 0)) == [5]
    replay = jxr.Stateful(BUFFER, 0, storage=jxr.DiskStorage("rows"))
    replay.add(7)
    assert replay.contents().trim().data.tolist() == [7]


@pytest.mark.slow
@pytest.mark.usefixtures("windows")
def test_on_windows_a_run_ends_with_a_policy_and_a_checkpoint(capsys):
    assert main(SHORT_RUN) == 0
    assert load_policy("run").env_name == "CartPole-v1"
    assert main([*SHORT_RUN, "--resume"]) == 0
    assert "100% done" in capsys.readouterr().out


@pytest.mark.parametrize("every", ["0", "60"])
def test_a_checkpoint_that_fails_does_not_cost_the_policy(monkeypatch, capsys, every):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", "run/checkpoint")

    monkeypatch.setattr(jxr, "save", fail)
    assert main([*SHORT_RUN, "--checkpoint-every", every]) != 0
    assert "No space left" in capsys.readouterr().err
    assert load_policy("run").env_name == "CartPole-v1"


@pytest.mark.usefixtures("any_fallocate")
def test_data_sets_and_disk_storage_work_whether_or_not_room_can_be_reserved():
    episodes().save("log")
    assert datasets.load("log").returns.tolist() == [3, 12]
    assert Path("log/data/main_data.hdf5").stat().st_size < 2**16  # The spare room is given back.
    replay = jxr.Stateful(BUFFER, 0, storage=jxr.DiskStorage("rows"))
    replay.add(7)
    assert replay.contents().trim().data.tolist() == [7]


@pytest.mark.parametrize("any_fallocate", ["missing", "EOPNOTSUPP"], indirect=True)
def test_without_reserving_what_is_larger_than_the_disk_is_refused(any_fallocate, monkeypatch):
    free_bytes(monkeypatch, 150_000)
    field = np.zeros(1000, np.uint8)  # One fits a hundred times, and two do not.
    jxr.Stateful(jxr.fifo(100), field, storage=jxr.DiskStorage("one"))
    with pytest.raises(OSError, match="No space left"):
        jxr.Stateful(jxr.fifo(100), (field, field), storage=jxr.DiskStorage("two"))
    assert os.listdir("two") == ["jaxreplay-storage.lock"]
    with pytest.raises(OSError, match="No space left"):
        episodes().save("log")
    assert sorted(os.listdir()) == ["one", "two"]
