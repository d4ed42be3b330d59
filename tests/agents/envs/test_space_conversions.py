"""Values reach an environment as members of its spaces, and an agent as it was trained on them."""

import collections

import gymnasium
import jax
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from commands import register, said
from gymnasium import spaces

import jaxreplay as jxr
from jaxreplay_agents import SAC, Actor, OnlineTrainer, Policy, QNetwork, make_env
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.vector import VectorEpisodes

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

UNIT = spaces.Box(0, 1, (1,))
EXPLORE = "train --env Tiny-v0 --agent sac --steps 60 --set warmup_steps=99 --set hidden="
EXPLORE += " --set curve_points=1 --set curve_episodes=1"
BOTH_PATHS = pytest.mark.parametrize("offline", [True, pytest.param(False, marks=new_gymnasium)])


def still(time):
    return np.float32([0])


def play(capsys, shape, network, layers, *, offline, status=0):
    params = jax.tree.map(lambda array: np.float32(array)[None], layers, is_leaf=is_list)
    name = "td3bc" if isinstance(network, Actor) else "dqn"
    origin = {"agent_name": name, "offline": offline, "gymnasium": not offline}
    Policy("Tiny-v0", shape, network, {"params": params}, **origin).save("policy.npz")
    return said(capsys, "evaluate policy.npz --episodes 1", status)


def is_list(value):
    return isinstance(value, list)


def constant_actor(unit):
    actions = {"kernel": [[0] * len(unit)], "bias": np.arctanh(unit).clip(-30, 30)}
    return {"obs": {"mean": [0], "scale": [1]}, "actions": actions}


@new_gymnasium
def test_training_tries_every_value_of_an_integer_box_which_the_env_may_edit(capsys, monkeypatch):
    def pay(action):
        action *= 50
        return 0

    space = spaces.Box(-1, 1, (2,), np.int32)
    received = register(monkeypatch, UNIT, space, still, pay)
    said(capsys, EXPLORE)
    assert np.unique(received).tolist() == [-1, 0, 1]
    assert all(map(space.contains, received))


@BOTH_PATHS
@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("space", "unit", "expected"),
    [
        (spaces.Box(-0.3, 0.3, (2,), np.float64), [1.0, -1.0], [0.3, -0.3]),
        (spaces.Box(-5, 5, (2,), np.int64), [0.18, -0.38], [1, -2]),
    ],
)
def test_an_evaluated_action_is_the_nearest_member_of_its_box(
    capsys, monkeypatch, space, unit, expected, offline
):
    received = register(monkeypatch, UNIT, space, still)
    play(capsys, (1,), Actor(space.low, space.high, ()), constant_actor(unit), offline=offline)
    assert received[0].tolist() == expected
    assert received[0].dtype == space.dtype


@new_gymnasium
def test_bounds_that_stand_for_infinity_are_refused_before_any_step(capsys, monkeypatch):
    most = np.finfo(np.float32).max
    received = register(monkeypatch, UNIT, spaces.Box(-most, most, (2,)), still)
    assert "bounds its actions at 3.40282e+38" in said(capsys, EXPLORE, 2)
    assert received == []


def test_a_jax_environment_whose_bounds_stand_for_infinity_is_refused():
    class Wide(type(make_env("Pendulum-v1"))):
        action_bounds = ((-1e30,), (1e30,))

    trainer = OnlineTrainer(SAC(Actor([-1], [1])), jxr.uniform(16), Wide(), steps=16)
    with pytest.raises(ValueError, match="Wide bounds its actions at 1e"):
        jax.eval_shape(trainer.init, jax.random.key(0))


def test_an_actor_with_the_widest_bounds_gives_finite_actions():
    most = np.finfo(np.float32).max
    actor, obs = Actor([-most], [most], ()), np.zeros((1, 1), np.float32)
    assert actor.apply(actor.init(jax.random.key(0), obs), obs).tolist() == [[0]]


@BOTH_PATHS
def test_integers_at_the_reset_do_not_round_later_observations(capsys, monkeypatch, offline):
    received = register(monkeypatch, UNIT, spaces.Discrete(2), lambda t: [0.75] if t else [0])
    layers = {"actions": {"kernel": [[0, 1]], "bias": [0.5, 0]}}  # Action 1 above 0.5.
    play(capsys, (1,), QNetwork(2, ()), layers, offline=offline)
    assert np.ravel(received).tolist() == [0, 1, 1]


@BOTH_PATHS
def test_an_observation_that_its_own_space_cannot_hold_is_refused(capsys, monkeypatch, offline):
    register(monkeypatch, spaces.Box(0, 1, (1,), np.uint8), spaces.Discrete(2), lambda t: [0.75])
    layers = {"actions": {"kernel": [[0, 1]], "bias": [0, 0]}}
    message = play(capsys, (1,), QNetwork(2, ()), layers, offline=offline, status=2)
    assert "has the value 0.75, but the environment's space is of uint8" in message


def backwards(time):
    return collections.OrderedDict(speed=np.float32([1]), angle=np.float32([0]))


TWO_FIELDS = spaces.Dict(angle=UNIT, speed=UNIT)
BY_FIELD = {"actions": {"kernel": np.eye(2), "bias": [0, 0]}}  # Action 1 has the speed's value.


@BOTH_PATHS
def test_fields_are_matched_by_name_in_evaluation_and_by_a_policy(capsys, monkeypatch, offline):
    received = register(monkeypatch, TWO_FIELDS, spaces.Discrete(2), backwards)
    shape = {"angle": (1,), "speed": (1,)}
    play(capsys, shape, QNetwork(2, ()), BY_FIELD, offline=offline)
    assert np.ravel(received).tolist() == [1, 1, 1]
    params = {"params": {"actions": {"kernel": np.eye(2)[None], "bias": np.zeros((1, 2))}}}
    assert Policy(None, shape, QNetwork(2, ()), params).act(backwards(0)) == 1


@new_gymnasium
def test_the_fields_of_a_final_observation_are_matched_by_name(monkeypatch):
    register(monkeypatch, TWO_FIELDS, spaces.Discrete(2), backwards, length=1)
    make = [gymnasium.registry["Tiny-v0"].entry_point]
    episodes = VectorEpisodes(
        gymnasium.vector.SyncVectorEnv(make, autoreset_mode="SameStep"), 0, None
    )
    last = episodes.step(np.int32([0]), None).steps.next_obs
    assert (last["angle"].item(), last["speed"].item()) == (0, 1)


@new_gymnasium
@pytest.mark.parametrize("frames", [None, 4])
def test_an_atari_game_keeps_its_own_time_limit(monkeypatch, frames):
    pytest.importorskip("ale_py")
    short = {"game": "pong", "max_num_frames_per_episode": 200, "frameskip": 4}
    spec = gymnasium.envs.registration.EnvSpec("Short-v0", "ale_py.env:AtariEnv", kwargs=short)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    monkeypatch.setattr(gym, "_LONGEST_EPISODE", 10)
    env = gym.open_env("Short-v0", frames=frames, to_evaluate=True)
    env.reset(seed=0)
    while not any(env.step(0)[2:4]):
        pass
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 200
