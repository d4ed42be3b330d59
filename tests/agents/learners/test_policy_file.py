"""A policy file of any format opens and acts, and a damaged one is refused."""

import dataclasses
import json
import os
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from jaxreplay_agents import BC, Actor, Policy, QNetwork, load_policy

# Written by the code of its day, and never to be regenerated. Seed 0 pushes right where
# obs @ [0.1, 0.5, 10, 2] > 0, which balances the pole, and seed 1 does the opposite.
FORMAT_1 = Path(__file__).parents[1] / "formats" / "policy_format_1.npz"
# The same. Its action is 5 + 5 * tanh(max(0, (obs - 1002) / 4) - 1).
FORMAT_2 = Path(__file__).parents[1] / "formats" / "policy_format_2.npz"
# The same: R2D2 with random weights, no dense layer and a memory of 2, on a dict of two fields.
FORMAT_3 = Path(__file__).parents[1] / "formats" / "policy_format_3.npz"
# The same: seeds 3 and 4 of an actor on two images and a vector, with random weights.
FORMAT_4 = Path(__file__).parents[1] / "formats" / "policy_format_4.npz"
# The same: BC with a horizon of 3. Its chunk is 1, 1, 0 where obs[0] > 0, and else 0, 0, 1.
FORMAT_4_CHUNKS = Path(__file__).parents[1] / "formats" / "policy_format_4_chunks.npz"

pytestmark = pytest.mark.usefixtures("quick_compile")


def altered(tmp_path, header=(), **arrays):
    with np.load(FORMAT_1) as original:
        text = json.dumps(json.loads(str(original["header"])) | dict(header))
        np.savez(tmp_path / "policy.npz", **{**original, "header": text, **arrays})
    return tmp_path


def test_a_file_of_format_1_still_opens_and_acts():
    policy = load_policy(FORMAT_1)
    obs = np.random.default_rng(0).normal(size=(100, 4))
    right = obs @ [0.1, 0.5, 10, 2] > 0
    assert (policy.env_name, policy.num_seeds) == ("CartPole-v1", 2)
    np.testing.assert_array_equal(policy.act(obs), right)
    np.testing.assert_array_equal(policy.act(obs, seed=1), ~right)
    assert policy.act(obs[0]).tolist() == right[0]


def test_a_file_of_format_2_still_opens_and_acts_within_its_bounds():
    policy = load_policy(FORMAT_2)
    obs = np.array([[990.0], [1004], [1008], [1e9]])
    assert (policy.env_name, policy.agent_name, policy.offline) == ("Aim-v0", "iql", True)
    expected = 5 + 5 * np.tanh(np.maximum(0, (obs - 1002) / 4) - 1)
    np.testing.assert_allclose(policy.act(obs), expected, rtol=1e-5)


def test_a_file_of_format_3_still_opens_and_remembers_as_the_manual_says():
    policy, memory, expected = load_policy(FORMAT_3), None, np.zeros((50, 2))
    with np.load(FORMAT_3) as file:
        arrays = {name[7:]: array[0] for name, array in file.items() if name != "header"}
    for x in np.random.default_rng(0).normal(size=(3, 50, 3)):
        actions, memory = policy.step({"speed": x[:, 2], "place": x[:, :2]}, memory)
        seen = x @ arrays["gru_input/kernel"] + arrays["gru_input/bias"]
        recalled = expected @ arrays["gru_kernel"]
        reset, keep = np.split(1 / (1 + np.exp(-seen - recalled)[:, :4]), 2, axis=1)
        expected = keep * expected + (1 - keep) * np.tanh(seen[:, 4:] + reset * recalled[:, 4:])
        np.testing.assert_allclose(memory, expected, atol=1e-5)
        values = expected @ arrays["actions/kernel"] + arrays["actions/bias"]
        np.testing.assert_array_equal(actions, values.argmax(axis=1))
    assert policy.gymnasium
    assert len(set(actions.tolist())) > 1


def test_a_file_of_format_4_still_opens_and_sees_images_as_the_manual_says():
    rng = np.random.default_rng(0)
    obs = {"arm": rng.random(2), "grey": rng.random((3, 3)), "stack": rng.random((2, 3, 3, 2))}
    with np.load(FORMAT_4) as file:
        arrays = {name[7:]: array[1] for name, array in file.items() if name != "header"}

    def layer(name, x):
        return x.ravel() @ arrays[f"{name}/kernel"] + arrays[f"{name}/bias"]

    features = [
        np.maximum(layer("conv_0", 0.5 * obs["grey"]), 0),
        np.maximum(layer("image_1_conv_0", 0.25 * np.concatenate(obs["stack"], axis=-1)), 0),
        (obs["arm"] - arrays["obs/mean"]) / arrays["obs/scale"],
    ]
    expected = np.tanh(layer("actions", np.concatenate(features)))
    np.testing.assert_allclose(load_policy(FORMAT_4).act(obs, seed=4), expected, atol=1e-5)


def test_a_file_with_a_horizon_still_opens_and_gives_chunks():
    policy = load_policy(FORMAT_4_CHUNKS)
    obs = np.float32([[1, 0, 0, 0], [-1, 0, 0, 0]])
    assert policy.horizon == 3
    assert policy.chunk(obs).tolist() == [[1, 1, 0], [0, 0, 1]]
    assert policy.chunk(obs[1]).tolist() == [0, 0, 1]
    assert policy.act(obs).tolist() == [1, 0]


def test_step_plays_a_chunk_of_vectors_to_its_end_before_it_looks_again():
    agent = BC(Actor([0, -1], [10, 1], hidden=()), horizon=3)
    obs = np.random.default_rng(0).normal(size=(7, 2, 4))  # [time, environment, feature]
    params = agent.init(jax.random.key(0), obs[:, 0]).params
    params = jax.tree.map(lambda leaf: leaf[None], params)
    policy = Policy(None, (4,), agent.network, params, agent_name="bc", horizon=3)
    memory = None
    for time in range(7):
        actions, memory = policy.step(obs[time], memory)
        expected = policy.chunk(obs[time - time % 3])[:, time % 3]
        np.testing.assert_allclose(actions, expected, rtol=1e-6)


@pytest.mark.parametrize("source", [FORMAT_4, FORMAT_4_CHUNKS])
def test_a_policy_is_saved_with_the_header_that_it_was_loaded_with(tmp_path, source):
    load_policy(source).save(tmp_path)
    with np.load(tmp_path / "policy.npz") as saved, np.load(source) as original:
        assert json.loads(str(saved["header"])) == json.loads(str(original["header"]))


def test_a_memory_for_other_observations_is_refused():
    policy = load_policy(FORMAT_4_CHUNKS)
    _, memory = policy.step(np.zeros(4))
    with pytest.raises(ValueError, match="memory must be None, or what step returned"):
        policy.step(np.zeros((3, 4)), memory)


def test_only_a_policy_of_bc_gives_chunks():
    with pytest.raises(ValueError, match="only bc predicts chunks"):
        load_policy(FORMAT_1).chunk(np.zeros(4))


def test_a_convolutional_policy_comes_back_exactly(tmp_path):
    network = QNetwork(3, hidden=(5,), channels=(2,))
    specs = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 4, 4, 2)))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda spec: rng.random((2, *spec.shape), np.float32), specs)
    Policy("Some-env", (4, 4, 2), network, params).save(tmp_path)
    loaded = load_policy(str(tmp_path))
    assert (loaded.network, loaded.obs_shape) == (network, (4, 4, 2))
    chex.assert_trees_all_equal(loaded.params, params)


def test_an_older_file_knows_no_limits_until_it_is_told_them(tmp_path):
    policy = load_policy(FORMAT_2)
    with pytest.raises(ValueError, match="does not record a robot's limits"):
        policy.command([1006.0])
    unit = dataclasses.replace(policy, network=policy.network.clone(low=[-1], high=[1]))
    dataclasses.replace(unit, limits=([0], [0.5])).save(tmp_path)
    assert load_policy(tmp_path).command([1006.0]).tolist() == [0.25]


def test_an_older_file_keeps_convolving_over_the_axes_that_it_was_trained_on(tmp_path):
    network = QNetwork(3, hidden=(), channels=(2,), channels_first=False)
    obs = np.random.default_rng(0).normal(size=(20, 3, 5, 5))
    params = network.init(jax.random.key(0), obs)
    Policy(None, (3, 5, 5), network, jax.tree.map(lambda leaf: leaf[None], params)).save(tmp_path)
    with np.load(tmp_path / "policy.npz") as saved:
        header = json.loads(str(saved["header"]))
        del header["network"]["channels_first"]
        np.savez(tmp_path / "older.npz", **{**saved, "header": json.dumps(header)})
    expected = network.apply(params, obs).argmax(axis=1)
    np.testing.assert_array_equal(load_policy(tmp_path / "older.npz").act(obs), expected)


def test_a_failed_save_leaves_the_old_policy_and_no_temporary_file(tmp_path, monkeypatch):
    (tmp_path / "policy.npz").write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        load_policy(FORMAT_1).save(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"version": 5}, "format 5.*Upgrade"),
        ({"horizon": 2}, "do not match its header"),
        ({"agent": "bc", "horizon": 2}, "do not match its header"),
        ({"agent": "bc", "horizon": 10**12}, "do not match its header"),
        ({"agent": "ppo"}, "'ppo'.*Upgrade"),
        ({"agent": "iql"}, "do not match its header"),
        ({"format": "other"}, "not a jaxreplay policy"),
        ({"obs_shape": [5]}, "do not match its header"),
        ({"seeds": 3}, "do not match its header"),
        ({"limits": {"low": [1], "high": [0]}}, "do not match its header"),
        ({"network": None}, "do not match its header"),
    ],
)
def test_a_policy_file_with_a_wrong_header_is_refused_with_the_reason(tmp_path, header, message):
    with pytest.raises(ValueError, match=message):
        load_policy(altered(tmp_path, header))


def test_a_policy_file_with_a_pickled_array_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a jaxreplay policy"):
        load_policy(altered(tmp_path, extra=np.array([{}], object)))


@pytest.mark.parametrize("length", [0, 10, 1000, -10])
def test_a_policy_file_cut_short_is_called_damaged(tmp_path, length):
    (tmp_path / "policy.npz").write_bytes(FORMAT_1.read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged"):
        load_policy(tmp_path)


def test_a_policy_refuses_a_wrong_observation_or_seed():
    policy = load_policy(FORMAT_1)
    with pytest.raises(ValueError, match=r"shape \(8,\), but this policy takes \(4,\)"):
        policy.act(np.zeros(8))
    with pytest.raises(ValueError, match="seed is 2"):
        policy.act(np.zeros(4), seed=2)
