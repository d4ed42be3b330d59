"""Images of every layout are convolved, and scaled by their own range."""

import chex
import jax
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from commands import register, said, summary_of
from gymnasium import spaces

from jaxreplay_agents import QNetwork, load_policy
from jaxreplay_agents._base.actions import Bounds, Choices
from jaxreplay_agents._learners.registry import AGENTS

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

KEY = jax.random.key(0)
RECIPES = [
    (name, command, actions)
    for name, spec in AGENTS.items()
    for command in spec.recipes
    for actions in (Choices(2), Bounds.of([0], [1]))
    if spec.takes(type(actions))
]


@pytest.mark.parametrize(("name", "command", "actions"), RECIPES, ids=str)
def test_every_agent_convolves_a_stack_of_colour_frames(name, command, actions):
    agent = AGENTS[name].recipes[command]((4, 9, 9, 3), actions).agent
    state = jax.eval_shape(agent.init, KEY, np.zeros((1, 4, 9, 9, 3), np.uint8))
    assert state.params["params"]["conv_0"]["kernel"].shape == (3 * 3 * 4 * 3, 16)
    if isinstance(actions, Bounds) and name != "bc":
        assert "conv_0" in state.critics.params["params"]


@pytest.mark.parametrize(
    ("shape", "inputs"),
    [
        ((84, 84), 8 * 8),
        ((4, 84, 84), 8 * 8 * 4),
        ((4, 96, 96, 3), 8 * 8 * 12),
        ((4, 3, 96, 96), 8 * 8 * 12),
        ((10, 10, 4), 3 * 3 * 4),
        ((10, 25), None),
        ((2, 2, 2), None),
    ],
)
def test_the_first_convolution_suits_the_shape(shape, inputs):
    agent = AGENTS["dqn"].recipes["train"](shape, Choices(2)).agent
    layers = jax.eval_shape(agent.init, KEY, np.zeros((1, *shape))).params["params"]
    assert (layers["conv_0"]["kernel"].shape[0] if "conv_0" in layers else None) == inputs


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_stack_acts_as_one_image_with_its_frames_channels_side_by_side(channels_first):
    stack = np.random.default_rng(0).random((2, 4, 5, 6, 3), np.float32)
    joined = np.concatenate(list(stack.swapaxes(0, 1)), axis=-1)
    plain = QNetwork(2, (), (2,), channels_first=False)
    params = plain.init(KEY, joined)
    stack = np.moveaxis(stack, -1, 2) if channels_first else stack
    found = plain.clone(channels_first=channels_first).apply(params, stack)
    np.testing.assert_allclose(found, plain.apply(params, joined), rtol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (8, 4), (2, 3)])
def test_a_cpus_gradients_are_those_that_jax_derives_on_other_devices(monkeypatch, size, stride):
    images = np.random.default_rng(0).random((2, 13, 18, 3), np.float32)
    network = QNetwork(2, (), (4,), kernels=(size,), strides=(stride,))
    params = jax.jit(network.init)(KEY, images)

    def gradients():
        return jax.jit(jax.grad(lambda *inputs: network.apply(*inputs).sum(), (0, 1)))(
            params, images
        )

    by_hand = gradients()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    chex.assert_trees_all_close(by_hand, gradients(), atol=1e-5)


def test_each_image_of_a_dict_has_its_own_scale():
    first, second = np.random.default_rng(0).random((2, 1, 4, 4, 1), np.float32)
    network = QNetwork(2, (), (2,))
    params = network.init(KEY, {"a": first, "b": second})
    scaled = network.clone(pixel_scale=(0.5, 0.25)).apply(params, {"a": 2 * first, "b": 4 * second})
    np.testing.assert_allclose(scaled, network.apply(params, {"a": first, "b": second}), rtol=1e-6)


@pytest.mark.slow
@new_gymnasium
def test_train_scales_each_image_by_its_space(capsys, monkeypatch):
    ranges = {"camera": (255, np.uint8), "depth": (10, np.float32), "heat": (np.inf, np.float32)}
    ranges["planes"] = 1, np.uint8
    fields = {name: spaces.Box(0, high, (3, 3, 1), kind) for name, (high, kind) in ranges.items()}
    space = spaces.Dict(fields | {"clock": spaces.Box(0, 1000, (1,))})
    register(monkeypatch, space, spaces.Discrete(2), lambda time: space.sample())
    said(capsys, "train --env Tiny-v0 --steps 4 --set warmup_steps=9 --set hidden= --out out")
    network = load_policy("out").network
    assert (network.pixel_scale, network.standardize) == ((1 / 255, 0.1, 1, 1), True)


def dots(count, seed):
    """Stacks of two colour frames, in the last of which one column is lit, and its place."""
    place = np.random.default_rng(seed).integers(6, size=count)
    frames = np.zeros((count, 2, 6, 6, 3), np.uint8)
    frames[np.arange(count), 1, :, place] = 1
    return frames, place


@pytest.mark.slow
@pytest.mark.parametrize("brightest", [1, 255])
def test_bc_learns_continuous_actions_from_frames_of_any_range(capsys, brightest):
    frames, place = dots(200, 0)
    columns = {"actions": place[:, None] / 5, "terminals": np.ones(200, bool)}
    columns["rewards"] = np.zeros(200)
    np.savez("log.npz", observations=frames * np.uint8(brightest), **columns)
    said(
        capsys,
        "offline log.npz --agent bc --steps 300 --set hidden=32 --set batch_size=32 --out out",
    )
    assert summary_of("out")["settings"]["pixel_scale"] == 1 / brightest
    frames, place = dots(50, 1)
    assert np.abs(load_policy("out").act(frames * brightest)[:, 0] - place / 5).mean() < 0.1


@pytest.mark.parametrize(
    "command", ["offline", pytest.param("train --offline-data", marks=new_gymnasium)]
)
@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 255, (3, 3, 1), np.uint8), 0.5, "has the value 0.5, but the environment's"),
        (spaces.Box(0, 1, (3, 3, 1)), np.uint8(200), "frames reach 200, but those of Tiny-v0 at"),
    ],
)
def test_a_log_of_frames_in_other_units_is_refused(
    capsys, monkeypatch, command, space, value, message
):
    register(monkeypatch, space, spaces.Discrete(2), lambda time: space.sample())
    ones = np.ones(4, int)
    frames = np.full((4, 3, 3, 1), value)
    np.savez("log.npz", observations=frames, actions=ones, rewards=ones, terminals=ones)
    assert message in said(capsys, f"{command} log.npz --env Tiny-v0", 2)
