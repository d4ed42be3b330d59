"""`jaxreplay train --actors`, with real actor processes."""

import os
import signal
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from commands import before_chunk, column, said, summary_of
from network import child, eventually

import jaxreplay as jxr
from jaxreplay_agents import DQN
from jaxreplay_agents._learners.train_state import TrainState
from jaxreplay_agents._training import driver
from jaxreplay_agents._training.actor import epsilon_ladder, initial_priorities
from jaxreplay_agents._training.apex import ApexTrainer

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

SMALL = "--set hidden=16 --set num_envs=4 --set curve_episodes=5 --set curve_points=4"
MATCH = f"train --env envs_for_actors:Match-v0 --out run --n-step 1 --set gamma=0.5 {SMALL}"


def actor_pids():
    return [int(path.name.removeprefix("actor-")) for path in Path().glob("actor-*")]


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


class Scaled(nn.Module):
    """Values the two actions at one and two times the observation, scaled by a parameter."""

    @nn.compact
    def __call__(self, obs):
        return self.param("scale", nn.initializers.ones, ()) * obs * np.float32([[1, 2]])


def test_an_actor_gives_each_step_its_n_step_error_within_the_episode_and_the_round():
    buffer = jxr.TrajectoryBuffer(64, num_envs=2, view=jxr.NStep(2, gamma=0.5))
    trainer = ApexTrainer(DQN(Scaled()), buffer, steps=1, num_envs=2, reward_clip=4.0)
    networks = TrainState({"params": {"scale": 1.0}}, {"params": {"scale": 10.0}}, None)
    steps = jxr.Step(
        obs=np.float32([[1, 2, 3], [1, 5, 6]])[..., None],
        action=np.int32([[0, 1, 0], [1, 0, 0]]),
        reward=np.float32([[1, 2, 9], [3, 0, 0]]),
        next_obs=np.float32([[2, 3, 4], [2, 6, 7]])[..., None],
        terminated=np.array([[False] * 3, [True, False, False]]),
        truncated=np.zeros((2, 3), bool),
    )
    # The target network values an observation x at 20 x.
    expected = [
        [1 + 2 / 2 + 60 / 4 - 1, 2 + 4 / 2 + 80 / 4 - 4, 4 + 80 / 2 - 3],
        [3 - 2, 140 / 4 - 5, 140 / 2 - 6],
    ]
    assert initial_priorities(trainer, networks, jax.random.key(0), steps).tolist() == expected


def test_the_environments_explore_as_in_the_paper():
    options = {"steps": 1, "num_envs": 8, "epsilon": 0.4, "final_epsilon": 0.4**8}
    trainer = ApexTrainer(DQN(Scaled()), jxr.uniform(8), **options)
    np.testing.assert_allclose(epsilon_ladder(trainer), 0.4 ** np.arange(1, 9))


@pytest.mark.slow
@new_gymnasium
def test_a_run_learns_at_its_replay_ratio_and_leaves_no_process(capsys):
    assert "Ape-X with 2 actors" in said(capsys, f"{MATCH} --actors 2 --steps 4000")
    assert column("run", "greedy_return")[-1] == 4
    assert 2 < column("run", "training_return")[-1] <= 4
    # The actors may be ahead of the learner or behind it, by a round of 32 steps in each of 4.
    assert abs(column("run", "buffer_added")[-1] - 4000) <= 128 + 4
    assert len(actor_pids()) == 2
    assert not any(map(is_running, actor_pids()))


@pytest.mark.slow
@new_gymnasium
def test_a_run_goes_on_when_its_only_actor_is_killed(capsys, monkeypatch):
    advance = driver._advance
    killed = []

    def kill_halfway(trainer, runs, iterations):
        if runs.iteration[0] >= 500 and not killed:
            killed.extend(actor_pids())
            os.kill(killed[0], signal.SIGKILL)
        return advance(trainer, runs, iterations)

    monkeypatch.setattr(driver, "_advance", kill_halfway)
    output = said(capsys, f"{MATCH} --actors 1 --steps 4000 --agent rainbow --set updates=2")
    assert "Actor 0 has ended with signal 9. Another takes its place." in output
    assert summary_of("run")["steps"] == 4000
    assert len(actor_pids()) == 2
    assert not any(map(is_running, actor_pids()))


@pytest.mark.slow
@new_gymnasium
def test_a_suspended_learner_counts_as_no_failure_of_its_actors():
    code = """
import os, runpy, signal
from jaxreplay_agents._training import actor_pool, driver

def suspend_halfway(trainer, runs, iterations):
    if runs.iteration[0] >= 500:
        driver._advance = advance
        os.kill(os.getpid(), signal.SIGSTOP)
    return advance(trainer, runs, iterations)

advance = driver._advance
driver._advance = suspend_halfway
actor_pool._MAX_FAILURES = 1
runpy.run_module("jaxreplay_agents", run_name="__main__")
"""
    with child("-c", code, *f"{MATCH} --actors 1 --steps 4000".split()) as learner:
        os.waitpid(learner.pid, os.WUNTRACED)
        eventually(lambda: not any(map(is_running, actor_pids())))
        learner.send_signal(signal.SIGCONT)
        assert learner.wait(120) == 0
    assert summary_of("run")["steps"] == 4000
    assert len(actor_pids()) == 2


@pytest.mark.slow
@new_gymnasium
def test_a_stopped_run_resumes_with_another_number_of_actors(capsys, monkeypatch):
    before_chunk(monkeypatch, 1)
    said(capsys, f"{MATCH} --actors 1 --steps 2000 --storage host", status=130)
    said(capsys, "train --out run --resume")
    added = column("run", "buffer_added")[-1]
    assert "Ape-X with 2 actors" in said(capsys, "train --out run --resume --actors 2 --steps 3000")
    assert abs(column("run", "buffer_added")[-1] - added - 1000) <= 2 * 132
    assert column("run", "greedy_return")[-1] == 4


@pytest.mark.slow
@new_gymnasium
def test_an_actor_that_keeps_failing_ends_the_run(capfd):
    output = said(capfd, f"train --env envs_for_actors:Raises-v0 --actors 1 {SMALL}", status=2)
    assert "ZeroDivisionError" in output
    assert "actor 0 has failed 3 times, now with exit status 1" in output


@pytest.mark.slow
@new_gymnasium
def test_a_reward_of_nan_ends_the_run_as_it_does_without_actors(capfd):
    output = said(capfd, f"train --env envs_for_actors:NaN-v0 --actors 1 {SMALL}", status=2)
    assert "the loss overflowed" in output
    assert "Traceback" not in output


@pytest.mark.slow
@new_gymnasium
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_actors_that_hang_neither_keep_the_learner_nor_outlive_it(number, status):
    command = f"train --env envs_for_actors:Hangs-v0 --actors 2 {SMALL}"
    with child("-m", "jaxreplay_agents", *command.split()) as learner:
        eventually(lambda: len(actor_pids()) == 2)
        learner.send_signal(number)
        assert learner.wait(60) == status
    eventually(lambda: not any(map(is_running, actor_pids())))


@pytest.mark.slow
@new_gymnasium
@pytest.mark.parametrize("agent", ["dqn", "rainbow"])
def test_the_default_run_solves_cartpole(agent, capsys):
    said(capsys, f"train --actors 2 --agent {agent} --out run")
    assert min(summary_of("run")["final_return"]) >= 475


@new_gymnasium
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent r2d2", "--actors is for dqn and rainbow, and not r2d2"),
        ("--env Pendulum-v1", "--actors is for dqn and rainbow, and not td3"),
        ("--seeds 2", "--actors cannot be used with --offline-data, --seeds or --devices"),
        ("--set num_envs=1", "num_envs is 1, but with --actors 2 it must be from 2 to 512"),
        ("--set exploration_share=0.5", "exploration_share has no effect with --actors"),
    ],
)
def test_what_does_not_go_with_actors_is_refused(flags, message, capsys):
    assert message in said(capsys, f"train --actors 2 {flags}", status=2)
