"""What an experiment needs: a seed, metrics as it goes, and a run that resumes and extends."""

import json
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from any_jax import since
from commands import TINY, arrays_of, before_chunk, column, metrics_of, said, summary_of

import jaxreplay as jxr
from jaxreplay_agents import load_policy
from jaxreplay_agents._cli import plain_progress

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

OFFLINE = f"offline log.h5 --steps 8 {TINY}"


class Killed(BaseException):
    """Leaves a run as abruptly as a kill does: with no checkpoint and no policy."""


def kill():
    raise Killed


@pytest.fixture(autouse=True)
def _with_a_log(write_log):
    write_log()


@pytest.mark.slow
def test_a_seed_gives_the_same_run_alone_as_among_others(capsys):
    said(capsys, f"{OFFLINE} --seed 4 --seeds 2 --out both")
    assert "seed 5:" in said(capsys, f"{OFFLINE} --seed 5 --env CartPole-v1")
    alone, both = load_policy("runs/CartPole-v1-offline-seed5"), load_policy("both")
    kernels = [each.params["params"]["dense_0"]["kernel"] for each in (alone, both)]
    np.testing.assert_allclose(kernels[0][0], kernels[1][1], atol=1e-5)
    assert np.abs(kernels[0][0] - kernels[1][0]).max() > 0.1
    assert column("both", "seed")[:2] == [4, 5]
    assert list(both.seeds) == [4, 5]
    with pytest.raises(ValueError, match="seed is 0, but the seeds are 4 to 5"):
        both.act(np.zeros(4), seed=0)


def test_metrics_grow_while_the_run_goes_and_a_killed_run_restarts_by_its_own_flags(
    capsys, monkeypatch
):
    before_chunk(monkeypatch, 3, kill)
    with pytest.raises(Killed):
        said(capsys, f"{OFFLINE} --seed 3 --out out")
    assert column("out", "step") == [2, 4]
    assert column("out", "buffer_size") == column("out", "buffer_added") == [5, 5]
    assert np.isfinite(column("out", "q_value")).all()
    killed = metrics_of("out")

    assert "began with 'jaxreplay offline'" in said(capsys, "train --out out --resume", 2)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    said(capsys, "offline --out ../out --resume")
    assert metrics_of("../out")[:2] == killed
    assert (summary_of("../out")["seed"], column("../out", "step")) == (3, [2, 4, 6, 8])
    assert not Path("../out/started.json").exists()


@pytest.mark.slow
def test_a_replaced_runs_metrics_stay_until_the_new_policy_is_written(capsys, monkeypatch):
    said(capsys, f"{OFFLINE} --out out")
    earlier = Path("out/metrics.csv").read_text()
    before_chunk(monkeypatch, 3, kill)
    with pytest.raises(Killed):
        said(capsys, f"{OFFLINE} --seed 1 --out out")
    assert Path("out/metrics-earlier.csv").read_text() == earlier
    said(capsys, "offline --out out --resume")
    assert summary_of("out")["seed"] == 1
    assert not Path("out/metrics-earlier.csv").exists()


def test_resume_never_replaces_a_finished_run_whose_checkpoint_is_gone(capsys):
    said(capsys, f"{OFFLINE} --out out")
    shutil.rmtree("out/checkpoint")
    assert "has no checkpoint to go on from" in said(capsys, "train --out out --resume", 2)
    assert summary_of("out")["command"] == "offline"


def scalars(folder):
    """Reads TensorBoard's records: a length, its checksum, an event and its checksum."""
    from tensorboardX.proto.event_pb2 import Event

    (file,) = Path(folder).iterdir()
    data, found = file.read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return sorted(found)


@pytest.mark.slow
def test_tensorboard_has_each_figure_of_the_table_once_after_a_resume(capsys, monkeypatch):
    before_chunk(monkeypatch, 2)
    said(capsys, f"{OFFLINE} --seed 2 --tensorboard --out out", 130)
    said(capsys, "offline --out out --resume")
    table = sorted(
        (int(row["step"]), name, float(cell))
        for row in metrics_of("out")
        for name, cell in row.items()
        if cell and name not in ("step", "seed")
    )
    events = scalars("out/tensorboard/seed-2")
    assert [each[:2] for each in events] == [each[:2] for each in table]
    np.testing.assert_allclose([each[2] for each in events], [each[2] for each in table], rtol=1e-5)
    said(capsys, f"{OFFLINE} --out out")
    assert not Path("out/tensorboard").exists()


def test_tensorboard_without_its_extra_gets_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    (line,) = said(capsys, "train --tensorboard", 2).splitlines()
    assert "pip install 'jaxreplay[tensorboard]'" in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(("seconds", "first"), [(1e9, "100%"), (0, "0%")])
def test_without_a_terminal_progress_is_plain_lines(capsys, monkeypatch, seconds, first):
    monkeypatch.setattr(plain_progress, "_SECONDS_BETWEEN_LINES", seconds)
    output = said(capsys, OFFLINE)
    lines = [line for line in output.splitlines() if "%" in line]
    assert (lines[0].split()[0], lines[-1].split()[0]) == (first, "100%")
    assert not set(output) & set("\r|")


@pytest.mark.slow
def test_a_checkpoint_never_imports_the_module_that_it_names(capsys, monkeypatch):
    Path("my_envs.py").write_text("")
    monkeypatch.syspath_prepend(".")
    said(capsys, f"{OFFLINE} --env my_envs:CartPole-v1 --out out")
    del sys.modules["my_envs"]
    assert "imports a module" in said(capsys, "offline --out out --resume", 2)
    assert "my_envs" not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--seeds 2 --replay prioritized --n-step 2 --devices 2",
        "--offline-data log.h5",
        pytest.param("--env gymnasium:CartPole-v1 --offline-data log.h5", marks=new_gymnasium),
    ],
)
def test_more_steps_extend_a_finished_run_and_its_buffer(capsys, flags):
    said(capsys, f"train --steps 128 {flags} {TINY} --out out")
    before = metrics_of("out")
    assert "had --steps 128, and this one has 64" in said(
        capsys, "train --out out --resume --steps 64", 2
    )
    said(capsys, "train --out out --resume --steps 256")
    after = metrics_of("out")
    assert after[: len(before)] == before
    assert [after[-1][name] for name in ("step", "buffer_added")] == ["256", "256"]
    # A trajectory buffer spends a slot on each episode's last observation.
    assert int(after[-1]["buffer_size"]) > 200
    said(capsys, "train --out out --resume")
    assert metrics_of("out") == after


@pytest.mark.slow
@new_gymnasium
def test_a_run_leaves_no_files_of_an_earlier_storage_or_of_other_seeds(capsys, monkeypatch):
    before_chunk(monkeypatch, 2)
    said(capsys, f"train --steps 64 --seeds 2 --storage disk {TINY} --out out", 130)
    Path("out/storage-1").mkdir(exist_ok=True)
    Path("out/storage-1/jaxreplay-rows-0").write_bytes(b"left by a kill")
    said(capsys, "train --out out --resume --storage host")
    usual = {"checkpoint", "policy.npz", "metrics.csv", "learning_curve.png", "summary.json"}
    assert {path.name for path in Path("out").iterdir()} == usual | {"checkpoint-seeds"}
    said(capsys, f"{OFFLINE} --out out")
    assert {path.name for path in Path("out").iterdir()} == usual


def test_bc_reports_its_loss_on_the_episodes_that_it_did_not_train_on(capsys):
    rng = np.random.default_rng(0)
    columns = {"obs": rng.normal(size=(900, 2)), "action": rng.uniform(-1, 1, (900, 1))}
    log = jxr.datasets.Episodes.from_arrays(
        **columns, reward=np.ones(900), terminated=np.arange(900) % 300 == 299
    )
    log.save("log")
    assert "1 of 3 episodes" in said(capsys, f"offline log --agent bc --steps 8 {TINY} --out out")
    held_out = log.holdout(0.1)[1].steps
    half_range = np.ptp(columns["action"]) / 2
    errors = (load_policy("out").act(held_out.obs) - held_out.action) / half_range
    assert summary_of("out")["holdout_loss"] == pytest.approx([float(np.mean(errors**2))], rel=1e-4)
    assert column("out", "buffer_size")[-1] == 600

    # The network and Adam's two moments, and no target or parameters of earlier points.
    saved = json.loads(Path("out/checkpoint/jaxreplay-checkpoint.json").read_text())["extras"]
    assert sum(name.endswith("dense_0/kernel") for name in saved) == 3


@pytest.mark.slow
@since(0, 5)  # The recorded results are for its random numbers.
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "rlpd"),
        pytest.param("train", "rainbow", marks=new_gymnasium),
        ("offline", "bc_on_frames"),
        ("offline", "robot"),
        ("offline", "frames_in_0.1.0"),
    ],
)
def test_a_run_that_an_earlier_release_stopped_ends_as_it_would_have_there(capsys, command, name):
    # Each was stopped in its seventh chunk. NAME.npz is where the same release then took it.
    archive = Path(__file__).parents[1] / "formats" / "earlier_runs.tar.xz"
    shutil.unpack_archive(archive, ".", filter="data")
    before = column(name, "loss")
    said(capsys, f"{command} --out {name} --resume")
    found, expected = arrays_of(f"{name}/policy.npz"), arrays_of(f"{name}.npz")
    assert found.keys() == expected.keys()
    for layer in expected:
        np.testing.assert_allclose(found[layer], expected[layer], atol=1e-4)
    np.testing.assert_array_equal(column(name, "loss")[: len(before)], before)
    assert load_policy(name).limits == load_policy(f"{name}.npz").limits
