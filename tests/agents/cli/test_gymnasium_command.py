"""`jaxreplay train` in environments that only Gymnasium has."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from commands import before_chunk, column, register, summary_of
from gymnasium import spaces

from jaxreplay_agents import load_policy
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile")


class Recall(gymnasium.Env):
    """Shows a cue once, and pays 1 for the right answer in the third step, and else -1."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), time=spaces.Discrete(4))
    action_space = spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.choice([-1, 1]), 0
        return {"cue": np.float32([self.cue]), "time": 0}, {}

    def step(self, action):
        self.time += 1
        reward = (self.time == 3) * self.cue * (2 * action - 3)
        return {"cue": np.float32([0]), "time": self.time}, reward, self.time == 3, False, {}


class Reach(gymnasium.Env):
    """Shows a target from 2 to 8, and charges the squared miss. One step."""

    observation_space = action_space = spaces.Box(0, 10, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(2, 8, 1)
        return self.target, {}

    def step(self, action):
        return self.target, -((action - self.target).item() ** 2), True, False, {}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in (Recall, Reach):
        spec = gymnasium.envs.registration.EnvSpec(f"{kind.__name__}-v0", kind)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)


def outcome(folder):
    with np.load(Path(folder, "policy.npz")) as policy:
        arrays = {name: array.tobytes() for name, array in policy.items()}
    return arrays, Path(folder, "metrics.csv").read_text()


def stop_and_resume(monkeypatch, command, first="", then=""):
    """Checks that a run which is stopped in its seventh chunk ends as an unbroken one does."""
    assert main(f"{command} --out unbroken".split()) == 0
    before_chunk(monkeypatch, 7)
    assert main(f"{command} --out out {first}".split()) == 130
    assert main(f"{command} --out out --resume {then}".split()) == 0
    assert outcome("out") == outcome("unbroken")


@pytest.mark.slow
@new_gymnasium
def test_r2d2_learns_to_recall_and_resumes_in_mid_episode_on_another_storage(capsys, monkeypatch):
    sizes = "--set length=2 --set period=1 --set burn_in=1 --set memory_size=8 --set hidden="
    command = f"train --agent r2d2 --env Recall-v0 --steps 2560 --seeds 2 {sizes}"
    command += " --set learning_rate=0.02 --set curve_episodes=4"
    stop_and_resume(monkeypatch, command, "--storage disk", "--storage host")
    assert summary_of("out")["final_return"] == [1, 1]
    assert not list(Path("out").glob("storage*"))
    capsys.readouterr()
    assert main(["evaluate", "out"]) == 0
    assert "median: 1.00" in capsys.readouterr().out

    policy = load_policy("out")
    for cue in (-1, 1):
        memory = None
        for time in range(3):
            obs = {"cue": [cue * (time == 0)], "time": np.eye(4)[time]}
            action, memory = policy.step(obs, memory)
        assert action == (cue == 1)
    with pytest.raises(ValueError, match="this policy has a memory"):
        policy.act(obs)


@pytest.mark.slow
@new_gymnasium
def test_rlpd_takes_half_of_each_batch_from_the_log_and_resumes(monkeypatch):
    # The log's rewards are 100 too high, so the critics settle halfway between the two sources.
    target, action = np.random.default_rng(0).uniform([2, 0], [8, 10], (2000, 2)).T[:, :, None]
    columns = {"rewards": 100 - (action - target)[:, 0] ** 2, "terminals": np.ones(2000, bool)}
    np.savez("log.npz", observations=target, actions=action, **columns)
    command = "train --agent sac --env Reach-v0 --offline-data log.npz --steps 800"
    command += " --set hidden= --set num_envs=2 --set learning_rate=0.1"
    stop_and_resume(monkeypatch, command, "--storage disk", "--storage host")
    summary = summary_of("out")
    assert (summary["settings"]["layer_norm"], summary["log"]["transitions"]) == (True, 2000)
    # A single loss varies by a tenth from seed to seed, so this takes the run's second half.
    settled_loss = np.mean(column("out", "loss")[-10:])
    assert settled_loss == pytest.approx(2 * 50**2 / 2, rel=0.25)


@pytest.mark.slow
@new_gymnasium
def test_atari_is_preprocessed_and_each_frame_stored_once(capsys, monkeypatch):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    short = {"game": "pong", "max_num_frames_per_episode": 60}
    spec = gymnasium.envs.registration.EnvSpec("Short-v0", "ale_py.env:AtariEnv", kwargs=short)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    sizes = "--set num_envs=1 --set curve_episodes=1 --set channels=2,2,2 --set hidden=4"
    assert main(f"train --env Short-v0 --steps 10 --out out {sizes}".split()) == 0
    settings = summary_of("out")["settings"]
    assert (settings["reward_clip"], settings["pixel_scale"]) == (1, 1 / 255)
    assert load_policy("out").obs_shape == (4, 84, 84)
    capsys.readouterr()
    assert main(["inspect", "out"]) == 0
    assert "uint8[84, 84]" in capsys.readouterr().out


def test_atari_without_its_extra_gets_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    monkeypatch.delitem(gymnasium.registry, "ALE/Pong-v5", raising=False)
    assert main(["train", "--env", "ALE/Pong-v5"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install ale-py opencv-python-headless" in line


def test_an_older_gymnasium_is_named_in_one_line(monkeypatch, capsys, tmp_path):
    monkeypatch.delattr(gymnasium.vector, "AutoresetMode", raising=False)
    assert main(["train", "--env", "FrozenLake-v1", "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "needs Gymnasium 1.1 or later" in line


@pytest.mark.slow
@new_gymnasium
def test_rainbow_tells_apart_two_prizes_beyond_its_first_support(monkeypatch):
    space = spaces.Box(0, 1, (1,))
    register(
        monkeypatch, space, spaces.Discrete(2), lambda t: [0], [150, 500].__getitem__, length=1
    )
    command = "train --agent rainbow --env Tiny-v0 --steps 4000 --seeds 4 --set curve_points=1"
    assert main(f"{command} --set hidden=16 --out out".split()) == 0
    assert summary_of("out")["final_return"] == [500] * 4
    assert column("out", "support_max") == [500] * 4
