"""`jaxreplay offline --agent bc --set horizon=N`, from the log to the saved policy."""

import shutil
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from commands import TINY, arrays_of, before_chunk, column, register, said, summary_of

import jaxreplay as jxr
from jaxreplay_agents import load_policy
from jaxreplay_agents._training import evaluators
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

FORMATS = Path(__file__).parents[1] / "formats"
# It takes the actions 1, 1 and 0 where obs[0] is positive, and else 0, 0 and 1.
CHUNKED_POLICY = FORMATS / "policy_format_4_chunks.npz"
OFFLINE = "offline log --agent bc --out out"


def save_log(obs, action, lengths):
    """Saves episodes of these lengths, which terminate, as `log`."""
    terminated = np.isin(np.arange(len(action)), np.cumsum(lengths) - 1)
    log = jxr.datasets.Episodes.from_arrays(
        obs=obs, action=action, reward=np.zeros(len(action)), terminated=terminated
    )
    log.save("log")
    return log


def loss_by_hand(policy, episodes, half_range):
    """Returns the mean, over the steps, of the squared error of the actions up to the end."""
    steps = episodes.steps
    losses = []
    for row, chunk in enumerate(np.asarray(policy.chunk(steps.obs))):
        left = np.argmax(steps.terminated[row:]) + 1
        logged = steps.action[row : row + min(left, len(chunk))]
        losses.append(np.mean(((chunk[: len(logged)] - logged) / half_range) ** 2))
    return np.mean(losses)


@pytest.mark.slow
def test_bc_learns_the_chunk_that_an_observation_implies(capsys):
    # A point turns by half a radian a step, and the action is its height. Each episode begins
    # anywhere, so a chunk that ran past an end, or a loss on padding, would teach another height.
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 13, 100)
    angle = np.concatenate([rng.uniform(0, 2 * np.pi) + np.arange(n) / 2 for n in lengths])
    obs = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    log = save_log(obs, 5 + 3 * np.sin(angle)[:, None], lengths)
    said(capsys, f"{OFFLINE} --set horizon=8 --steps 1000 --set curve_points=4")

    policy = load_policy("out")
    expected = 5 + 3 * np.sin(angle[:, None] + np.arange(8) / 2)
    np.testing.assert_allclose(policy.chunk(obs)[..., 0], expected, atol=0.3)

    training, held_out = log.holdout(0.1)
    assert column("out", "buffer_size")[-1] == training.transitions
    by_hand = loss_by_hand(policy, held_out, half_range=np.ptp(log.steps.action) / 2)
    assert summary_of("out")["holdout_loss"] == pytest.approx([by_hand], rel=1e-3)


def test_evaluate_plays_each_chunk_to_its_end_in_gymnasium(capsys, monkeypatch):
    spaces = gymnasium.spaces.Box(-9, 9, (4,)), gymnasium.spaces.Discrete(2)
    played = register(monkeypatch, *spaces, lambda time: np.float32([0.5 - time] * 4), length=7)
    said(capsys, f"evaluate {CHUNKED_POLICY} --env Tiny-v0 --episodes 1")
    assert played == [1, 1, 0, 0, 0, 1, 0]


class Digits:
    """Observes 0.5 less the time. An episode's return has its actions as decimal digits."""

    num_actions = 2
    max_steps = 5

    def reset(self, key):
        return jnp.int32(0), jnp.full(4, 0.5)

    def step(self, time, key, action):
        return time + 1, jnp.full(4, -0.5) - time, action * 10 ** (4 - time), False


def test_evaluate_plays_each_chunk_to_its_end_in_jax(capsys, monkeypatch):
    monkeypatch.setattr(evaluators, "is_in_jax", lambda name: True)
    monkeypatch.setattr(evaluators, "make_env", lambda name: Digits())
    assert "seed 0: 11000.00" in said(capsys, f"evaluate {CHUNKED_POLICY} --env Digits-v0")


@pytest.mark.slow
def test_bc_learns_discrete_chunks_from_images(capsys):
    # A dot moves down the diagonal and starts over, and the action is its row.
    rng = np.random.default_rng(0)
    row = (rng.integers(0, 5, (30, 1)) + np.arange(4)).ravel() % 5
    frames = np.zeros((len(row), 5, 5, 1), np.uint8)
    frames[np.arange(len(row)), row, row] = 255
    save_log(frames, row, [4] * 30)
    said(capsys, f"{OFFLINE} --set horizon=3 --steps 400 --set batch_size=32 --set curve_points=2")
    policy = load_policy("out")
    assert policy.network.channels
    np.testing.assert_array_equal(policy.chunk(frames), (row[:, None] + np.arange(3)) % 5)


@pytest.mark.slow
def test_two_seeds_of_chunks_resume_and_evaluate_as_an_unbroken_run(capsys, monkeypatch):
    rng = np.random.default_rng(0)
    save_log(rng.uniform(-1, 1, (12, 3)), rng.uniform(-2, 2, (12, 1)), [3, 4, 5])
    command = f"offline log --agent bc --env Pendulum-v1 --seeds 2 --steps 40 {TINY}"
    command += " --set horizon=20"  # A chunk is longer than the whole log.
    said(capsys, f"{command} --out unbroken")
    before_chunk(monkeypatch, 2)
    said(capsys, f"{command} --out out", 130)
    assert "had horizon 20" in said(capsys, "offline --out out --resume --set horizon=2", 2)
    said(capsys, "offline --out out --resume")

    np.testing.assert_equal(arrays_of("out/policy.npz"), arrays_of("unbroken/policy.npz"))
    assert Path("out/metrics.csv").read_text() == Path("unbroken/metrics.csv").read_text()
    first, second = summary_of("out")["final_return"]
    assert first != second
    assert f"seed 1: {second:.2f}" in said(capsys, "evaluate out")


def test_a_run_from_before_chunks_cannot_resume_with_a_horizon(capsys):
    shutil.unpack_archive(FORMATS / "earlier_runs.tar.xz", ".", filter="data")
    message = said(capsys, "offline --out bc_on_frames --resume --set horizon=8", 2)
    assert "the run had horizon 1, and this one has 8" in message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["g1-bottle-first10-v2.1", "apple-storage-v3"])
def test_the_held_out_loss_of_chunks_falls_on_lerobot_data(capsys, public_data, name):
    log = public_data / "lerobot" / name
    said(capsys, f"offline {log} --agent bc --set horizon=8 --steps 1000 --out out")
    untrained, *_, trained = column("out", "holdout_loss")
    assert trained < untrained


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent bc --set horizon=0", "horizon is '0', but must be a whole number from 1 to 1000"),
        ("--agent bc --set horizon=2.5", "horizon is '2.5', but must be a whole number"),
        ("--agent bc --set horizon=1001", "horizon is '1001', but must be a whole number"),
        ("--agent dqn --set horizon=8", "there is no setting 'horizon'"),
    ],
)
def test_a_wrong_horizon_gets_a_one_line_error(capsys, write_log, flags, message):
    assert main(["offline", str(write_log()), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


def test_train_refuses_to_start_from_a_policy_with_chunks(capsys):
    (line,) = said(capsys, f"train --init {CHUNKED_POLICY}", 2).splitlines()
    assert "predicts 3 actions at once" in line
    assert not Path("runs").exists()
