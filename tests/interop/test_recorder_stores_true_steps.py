"""`Recorder` against environments that note every step that they really take."""

import collections
import contextlib
import functools

import gymnasium
import jax
import numpy as np
import pytest
from any_gymnasium import HAS_AUTORESET_MODES, new_gymnasium
from gymnasium import spaces

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import Recorder, example

pytestmark = pytest.mark.usefixtures("quick_compile")

MODES = ["NextStep", "SameStep", "Disabled"]


class Counter(gymnasium.Env):
    """Every observation is a new number, in one reused array. It spoils the action that it gets."""

    observation_space = spaces.Dict(z=spaces.Box(0, 1e6, (1,), np.float64), a=spaces.Discrete(9))
    action_space = spaces.Box(0, 100, (1,), np.float32)

    def __init__(self, number=0):
        self.array = np.array([1000.0 * number])
        self.lengths = np.random.default_rng(number)
        self.taken = []

    def observe(self):
        self.array += 1
        return collections.OrderedDict(z=self.array, a=int(self.array[0]) % 9)

    def reset(self, *, seed=None, options=None):
        self.left = self.lengths.integers(1, 5)
        return self.observe(), {}

    def step(self, action):
        before, self.left = self.array[0], self.left - 1
        ended = bool(self.left == 0)
        flags = (ended, False) if before % 2 else (False, ended)
        obs = self.observe()
        if ended:  # A vector environment keeps this one while it resets.
            obs = collections.OrderedDict(obs, z=self.array.copy())
        self.taken.append((before, action[0], before / 2, before + 1, *flags))
        action[0] = -1
        return obs, before / 2, *flags, {}


def vector(mode, kind="SyncVectorEnv"):
    makers = [functools.partial(Counter, number) for number in range(3)]
    return getattr(gymnasium.vector, kind)(makers, autoreset_mode=mode, copy=False)


def stored(replay):
    step = replay.contents().trim().data
    for obs in (step.obs, step.next_obs):
        assert (obs["a"] == obs["z"][:, 0] % 9).all()
    columns = step.obs["z"], step.action, step.reward, step.next_obs["z"], *step[4:6]
    return sorted(map(tuple, np.column_stack(columns).tolist()))


def play(envs, mode, steps=25, resets=(7, 8, 15)):
    envs.reset(seed=0)
    for turn in range(steps):
        *_, terminated, truncated, _ = envs.step(np.full((3, 1), turn, np.float32))
        mask = (terminated | truncated) & (mode == "Disabled")
        if turn in resets:
            mask |= np.arange(3) != turn % 3
        if mask.any():
            envs.reset(options={"reset_mask": mask})


@new_gymnasium
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("listed", [False, True])
def test_a_vectors_true_steps_are_stored_and_no_others(mode, listed):
    envs = vector(mode)
    vector(MODES[MODES.index(mode) - 1])  # It may overwrite the metadata that both share.
    replay = jxr.Stateful(jxr.uniform(100), example(envs))
    wrapped = gymnasium.wrappers.vector.DictInfoToList(envs) if listed else envs
    play(Recorder(wrapped, replay), mode)
    assert stored(replay) == sorted(step for env in envs.envs for step in env.taken)


@new_gymnasium
@pytest.mark.parametrize("mode", MODES)
def test_no_window_joins_steps_across_a_reset_by_hand(mode):
    envs = vector(mode)
    replay = jxr.Stateful(jxr.SequenceBuffer(300, length=2, num_envs=3), example(envs))
    play(Recorder(envs, replay), mode)
    pairs = [pair for env in envs.envs for pair in zip(env.taken, env.taken[1:], strict=False)]
    whole = [(a[0], b[0]) for a, b in pairs if a[3] == b[0] or any(a[4:])]
    assert len(whole) < len(pairs)
    windows = replay.contents().trim().data.obs["z"][..., 0]
    assert sorted(map(tuple, windows.tolist())) == sorted(whole)


def autoreset(env):
    """It resets in the next step, and before Gymnasium 1.0 in the same one."""
    wrappers = gymnasium.wrappers
    return (getattr(wrappers, "Autoreset", None) or wrappers.AutoResetWrapper)(env)


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_single_environments_true_steps_are_stored_and_no_others(by_hand):
    inner = Counter()
    replay = jxr.Stateful(jxr.uniform(100), example(inner))
    env = Recorder(inner if by_hand else autoreset(inner), replay)
    env.reset()
    for turn in range(30):
        *_, terminated, truncated, _ = env.step(np.float32([turn]))
        if turn == 11 or (by_hand and (terminated or truncated)):
            env.reset()
    assert stored(replay) == inner.taken
    assert isinstance(env, Recorder)
    assert isinstance(env, gymnasium.Wrapper)


def test_reset_and_close_end_an_episode_so_that_its_last_steps_can_be_sampled():
    env = gymnasium.make("CartPole-v1")
    online = jxr.TrajectoryBuffer(50, view=jxr.NStep(5, gamma=0.5))
    replay = jxr.Stateful(jxr.Mixed([online, online]), (example(env),) * 2)
    with Recorder(env, replay, source=1) as env:
        for _ in range(2):
            env.reset(seed=0)
            env.step(0), env.step(1)
        replay.close()
    steps = online.contents(replay.state[1]).trim().data
    assert (steps.reward.tolist(), steps.discount.tolist()) == ([1.5, 1] * 2, [0.25, 0.5] * 2)


def test_an_example_has_the_spaces_structure_shapes_and_dtypes():
    env = Counter()
    env.observation_space = spaces.Tuple([spaces.Box(0, 255, (4, 3), np.uint8), spaces.Discrete(3)])
    env.action_space = spaces.Dict(a=spaces.MultiBinary(2), b=spaces.MultiDiscrete([2, 3, 4]))
    step = jax.tree.map(lambda x: f"{np.asarray(x).dtype}{np.shape(x)}", example(env))
    obs = ("uint8(4, 3)", "int64()")
    action = {"a": "int8(2,)", "b": "int64(3,)"}
    assert step == jxr.Step(obs, action, "float32()", obs, "bool()", "bool()")


def test_the_recorder_names_a_bad_argument_or_call():
    env = Counter()
    replay = jxr.Stateful(jxr.TrajectoryBuffer(40, num_envs=4), example(env))
    with pytest.raises(ValueError, match="has num_envs=4, but env has 1"):
        Recorder(env, replay)
    with pytest.raises(ValueError, match=r"replay must be a jxr\.Stateful"):
        Recorder(env, replay.buffer)
    with pytest.raises(ValueError, match="env must be a Gymnasium environment"):
        example("CartPole-v1")
    with pytest.raises(gymnasium.error.ResetNeeded):
        Recorder(env, jxr.Stateful(jxr.uniform(100), example(env))).step([0])
    env.action_space = spaces.Text(5)
    with pytest.raises(ValueError, match="A Text space has no fixed array form"):
        example(env)


def test_a_vector_environment_names_the_gymnasium_that_it_needs(monkeypatch):
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync")
    replay = jxr.Stateful(jxr.uniform(100), example(Counter()))
    monkeypatch.setattr(gymnasium, "__version__", "1.0.0")
    with pytest.raises(
        ImportError, match=r"needs gymnasium 1.1 or later, but 1.0.0 is installed.$"
    ):
        Recorder(envs, replay)


@new_gymnasium
def test_a_wrapper_that_the_last_observation_would_skip_is_refused():
    class Doubled(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            obs, *rest = self.env.step(actions)
            return obs | {"z": 2 * obs["z"]}, *rest

    envs = Doubled(vector("SameStep"))
    with pytest.raises(ValueError, match="its last observation then skips the wrappers"):
        play(Recorder(envs, jxr.Stateful(jxr.uniform(100), example(envs))), "SameStep")


@pytest.mark.skipif(HAS_AUTORESET_MODES, reason="A newer one's wrapper resets in the next step.")
def test_a_wrapper_around_an_older_autoreset_is_refused():
    env = autoreset(gymnasium.make("CartPole-v1", max_episode_steps=1))
    env = gymnasium.wrappers.TransformObservation(env, lambda obs: obs + 100)
    env = Recorder(env, jxr.Stateful(jxr.uniform(100), example(env)))
    env.reset(seed=0)
    with pytest.raises(ValueError, match="its last observation then skips the wrappers"):
        env.step(0)


@new_gymnasium
@pytest.mark.parametrize("mode", MODES[:2])
def test_a_step_that_fails_halfway_leaves_no_false_step_and_no_window_across_it(mode):
    envs = vector(mode)
    replay = jxr.Stateful(jxr.SequenceBuffer(300, length=2, num_envs=3), example(envs))
    recorder = Recorder(envs, replay)
    recorder.reset(seed=0)
    for turn in range(40):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(TypeError):
            if turn % 7 == 3:
                patch.setattr(envs.envs[1], "step", None)
            recorder.step(np.full((3, 1), turn, np.float32))
    pairs = [pair for env in envs.envs for pair in zip(env.taken, env.taken[1:], strict=False)]
    true = {(a[0], a[3], b[0], b[3]) for a, b in pairs}
    windows = replay.contents().trim().data
    found = np.concatenate([windows.obs["z"], windows.next_obs["z"]], axis=2).reshape(-1, 4)
    assert len(found) > 40
    assert set(map(tuple, found.tolist())) <= true
