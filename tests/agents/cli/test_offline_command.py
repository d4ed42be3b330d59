"""`jaxreplay offline` with continuous actions, and with Gymnasium as the judge."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from commands import said

from jaxreplay_agents import load_policy

pytestmark = pytest.mark.usefixtures("quick_compile")

FORMAT_2 = Path(__file__).parents[1] / "formats" / "policy_format_2.npz"


class Aim(gymnasium.Env):
    """Shows a target from 2 to 8, far from unit scale, and charges the squared miss. One step."""

    observation_space = gymnasium.spaces.Box(0, 2000, (1,))
    action_space = gymnasium.spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(2, 8)
        return np.float32([1000 + self.target]), {}

    def step(self, action):
        return np.float32([1000]), -((action[0] - self.target) ** 2), True, False, {}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Aim-v0", Aim, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    rng = np.random.default_rng(0)
    for name in ("a.npz", "b.npz"):
        target, action = rng.uniform(2, 8, 500), rng.uniform(0, 10, 500)
        action[0] = 11
        np.savez(
            name,
            observations=1000 + target[:, None],
            actions=action[:, None],
            rewards=-((action - target) ** 2),
            terminals=np.ones(500, bool),
        )


def mean_return(capsys, command):
    return float(re.search(r"seed 0: (\S+)", said(capsys, command))[1])


def replayed(policy, episodes):
    env = gymnasium.make("Aim-v0")
    return np.mean(
        [env.step(np.asarray(policy.act(env.reset(seed=i)[0])))[1] for i in range(episodes)]
    )


@pytest.mark.slow
def test_a_log_of_random_aims_gives_a_policy_that_hits_in_gymnasium(capsys):
    out = said(capsys, "offline a.npz b.npz --env Aim-v0 --steps 600 --out out")
    assert "1,000 transitions" in out
    assert "count as on them: 2." in out
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["agent"] == "td3bc"
    # The log gets -11, and the mean of its actions, which is all that imitation finds, gets -3.
    (final,) = summary["final_return"]
    assert final > -0.5
    assert replayed(load_policy("out"), 20) == pytest.approx(final, rel=1e-3)
    assert mean_return(capsys, "evaluate out") == round(final, 2)


@pytest.mark.slow
def test_a_log_of_whole_number_torques_trains_as_continuous_actions(capsys):
    with np.load("a.npz") as log:
        np.savez("whole.npz", **{**log, "actions": np.resize([-2, 0, 1], (500, 1))})
    out = said(capsys, "offline whole.npz --steps 1 --out out")
    assert "takes the log's continuous actions from [-2] to [1]" in out
    assert load_policy("out").agent_name == "td3bc"
    assert "Number the actions from 0" in said(capsys, "offline whole.npz --agent dqn", 2)


def test_channel_first_frames_are_convolved_over_height_and_width(capsys):
    frames, ones = np.random.default_rng(0).random((20, 2, 6, 6)), np.ones(20, int)
    np.savez("frames.npz", observations=frames, actions=ones, rewards=ones, terminals=ones)
    command = "offline frames.npz --steps 1 --out out"
    assert "with their channels first" in said(capsys, command)
    params = load_policy("out").params["params"]
    assert params["conv_0"]["kernel"].shape == (1, 3 * 3 * 2, 16)
    assert params["dense_0"]["kernel"].shape == (1, 4 * 4 * 16, 128)


def test_evaluate_plays_as_many_different_episodes_as_it_is_asked_for(capsys):
    policy = load_policy(FORMAT_2)
    policy = dataclasses.replace(policy, env_name=None)
    policy.save("bare.npz")
    assert "Name one with --env" in said(capsys, "evaluate bare.npz", 2)
    found = mean_return(capsys, "evaluate bare.npz --env Aim-v0 --episodes 25")
    assert found == pytest.approx(replayed(policy, 25), abs=0.006)


def test_only_the_user_can_have_a_module_imported(capsys, monkeypatch):
    Path("my_envs.py").write_text("")
    monkeypatch.syspath_prepend(".")
    dataclasses.replace(load_policy(FORMAT_2), env_name="my_envs:Aim-v0").save("policy.npz")
    assert "imports a module" in said(capsys, "evaluate .", 2)
    assert "my_envs" not in sys.modules
    said(capsys, "evaluate . --env my_envs:Aim-v0")
    assert sys.modules.pop("my_envs")
    dataclasses.replace(load_policy(FORMAT_2), env_name="gymnasium:Aim-v0").save("policy.npz")
    assert "episodes of gymnasium:Aim-v0" in said(capsys, "evaluate .")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("offline a.npz --agent dqn", "continuous, so --agent must be td3bc or iql"),
        ("offline a.npz --agent dqn --env Aim-v0", "[0] to [10], so --agent must be td3bc or iql"),
        ("offline a.npz --env Pendulum-v1", "shape (1,), but Pendulum-v1 gives (3,)"),
        ("offline a.npz --env pendulum-v1", "Did you mean Pendulum-v1?"),
        ("offline a.npz --env FrozenLake-v1", "observes a Discrete"),
        ("offline a.npz --env absent_module:Aim-v0", "cannot make absent_module:Aim-v0"),
        ("offline a.npz a.npz", "given twice"),
        (f"evaluate {FORMAT_2} --env Pendulum-v1", "Pendulum-v1 has (3,) and continuous"),
    ],
    ids=range(8),
)
def test_a_log_that_does_not_fit_the_env_or_agent_gets_a_one_line_error(capsys, command, message):
    (line,) = said(capsys, command, 2).splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", ["offline", "train --offline-data"])
def test_a_log_whose_actions_are_in_other_units_is_refused(capsys, command):
    degrees = np.linspace(-180, 180, 50)[:, None]
    ones = np.ones(50)
    np.savez(
        "log.npz", observations=np.zeros((50, 3)), actions=degrees, rewards=ones, terminals=ones
    )
    message = said(capsys, f"{command} log.npz --env Pendulum-v1", 2)
    assert (
        "100% of the log's actions lie beyond the bounds: part 0 runs from -180 to 180" in message
    )
