"""The host loop, against the steps that its environments really took."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import jaxreplay as jxr
from jaxreplay_agents import DQN, GymnasiumTrainer, QNetwork
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.vector import VectorEpisodes

pytestmark = [pytest.mark.usefixtures("quick_compile"), new_gymnasium]

KEY = jax.random.key(0)
STATES = np.eye(2, dtype=np.float32)


class Probe(gymnasium.Env):
    """Action 0 leads to the second state and 1 terminates. Staying there is always truncated."""

    observation_space = spaces.Dict(state=spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.taken = []

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return {"state": STATES[0]}, {}

    def step(self, action):
        before, self.state = self.state, 1
        reward = [[0.0, -1.0], [1.0, 0.5]][before][action]
        flags = bool(action == 1), bool(before == 1 and action == 0)
        self.taken.append((before, action, reward, 1, *flags))
        return {"state": STATES[1]}, reward, *flags, {}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_each_autoreset_mode_stores_the_real_steps_and_reaches_the_true_values(mode):
    envs = SyncVectorEnv([Probe] * 4, autoreset_mode=mode, copy=False)
    agent = DQN(QNetwork(2, hidden=()), learning_rate=0.1, gamma=0.5, target_rate=0.2)
    settings = {"steps": 1600, "num_envs": 4, "warmup_steps": 40, "final_epsilon": 1.0}
    trainer = GymnasiumTrainer(agent, jxr.uniform(1600), **settings)
    run, metrics = trainer.advance(trainer.init(KEY, envs), trainer.iterations)

    stored = jax.device_get(run.buffer_state.contents())
    obs, action, reward, next_obs, *flags, _ = stored.data
    columns = obs["state"].argmax(axis=1), action, reward, next_obs["state"].argmax(axis=1), *flags
    taken = [step for env in envs.envs for step in env.taken]
    assert sorted(np.column_stack(columns)[stored.valid].tolist()) == sorted(map(list, taken))
    assert metrics.episodes.sum() == sum(any(step[4:]) for step in taken)
    assert metrics.total_return.sum() == sum(step[2] for step in taken)
    assert metrics.learned.tolist() == [False] * 9 + [True] * 391
    values = jax.jit(agent.network.apply)(run.params, {"state": STATES})
    np.testing.assert_allclose(values, [[1, -1], [2, 0.5]], atol=0.02)


class Film(gymnasium.Env):
    """Each frame is a number that its seed decides, and so is the episode's length."""

    observation_space = spaces.Box(0, 255, (1,), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = np.uint8([self.np_random.integers(200) + action])
        return frame, 3.0, self.np_random.random() < 0.2, False, {}


class Recorded(gymnasium.Wrapper):
    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        before, (self.obs, *rest) = self.obs, self.env.step(action)
        self.seen.append([before.tolist(), self.obs.tolist()])
        return self.obs, *rest


@pytest.mark.slow
def test_a_stack_is_stored_as_one_frame_and_drawn_as_the_agent_saw_it():
    seen = []
    stacked = lambda: Recorded(gymnasium.wrappers.FrameStackObservation(Film(), 3), seen)  # noqa: E731
    buffer = jxr.TrajectoryBuffer(200, num_envs=2, view=jxr.NStep(history=3))
    settings = {"steps": 80, "num_envs": 2, "reward_clip": 1.0}
    trainer = GymnasiumTrainer(DQN(QNetwork(2, hidden=())), buffer, **settings)
    run, metrics = trainer.advance(trainer.init(KEY, SyncVectorEnv([stacked] * 2)), 40)
    data = run.buffer_state.contents().trim().data
    assert sorted(jnp.stack([data.obs, data.next_obs], axis=1).tolist()) == sorted(seen)
    assert run.buffer_state.stats().cuts == 0
    assert set(data.reward.tolist()) == {1}
    assert metrics.total_return.sum() > len(seen)  # Returns are not clipped.
    with pytest.raises(ValueError, match=r"Wrap each environment in FrameStackObservation"):
        trainer.init(KEY, SyncVectorEnv([Film] * 2))


def episodes_of(make):
    envs = SyncVectorEnv([make] * 4, autoreset_mode="Disabled")
    return VectorEpisodes(envs, 7, np.zeros((4, 1)))


def play(episodes, count):
    actions = np.random.default_rng(0).integers(2, size=(count, 4))
    return [episodes.step(row, episodes.memory + 1) for row in actions]


@pytest.mark.parametrize("count", [0, 1, 30])
def test_episodes_under_way_are_restored_by_playing_them_again(count):
    first, second = episodes_of(Film), episodes_of(Film)
    play(first, count)
    assert not second.restore(first.snapshot()).any()
    np.testing.assert_equal(play(second, 20), play(first, 20))
    np.testing.assert_equal(second.snapshot(), first.snapshot())


def test_a_recurrent_memory_starts_anew_with_each_episode():
    episodes, lengths = episodes_of(Film), np.zeros(4)
    for stepped in play(episodes, 30):
        lengths = np.where(stepped.steps.terminated, 0, lengths + 1)
    assert episodes.memory[:, 0].tolist() == lengths.tolist()


def test_an_episode_that_does_not_repeat_from_its_seed_begins_anew():
    frames = iter(range(256))

    class Fickle(Film):
        def step(self, action):
            return np.uint8([next(frames)]), 1.0, False, False, {}

    first, second = episodes_of(Fickle), episodes_of(Fickle)
    play(first, 3)
    assert second.restore(first.snapshot()).all()
    assert not second.memory.any()
    assert not second.snapshot()["totals"].any()


@pytest.mark.parametrize(
    ("space", "given", "taken"),
    [
        (spaces.Discrete(3, start=-1), 0, -1),
        (spaces.MultiDiscrete([2, 3], start=[10, 20]), 5, [11, 22]),
        (spaces.MultiBinary(3), 6, [1, 1, 0]),
        (spaces.Box(0, 9, (2, 1)), np.float32([1, 2]), [[1], [2]]),
    ],
)
def test_gymnasiums_spaces_are_adapted_to_those_that_agents_take(monkeypatch, space, given, taken):
    class Echo(gymnasium.Env):
        observation_space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(2)] * 2))
        action_space = space

        def reset(self, *, seed=None, options=None):
            return {"pair": (1, 0)}, {}

        def step(self, action):
            return {"pair": (0, 0)}, 0.0, False, False, {"action": action}

    monkeypatch.setitem(
        gymnasium.registry, "Echo-v0", gymnasium.envs.registration.EnvSpec("Echo-v0", Echo)
    )
    env = gym.open_env("Echo-v0", frames=1)
    assert env.reset()[0]["pair"].tolist() == [0, 1, 1, 0]
    np.testing.assert_array_equal(env.step(given)[4]["action"], taken)
