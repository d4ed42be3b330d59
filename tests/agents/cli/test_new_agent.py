"""A whole agent, with a network of its own, reaches the command line from this one module."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxreplay_agents import load_policy
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._learners.networks import NetworkSpec
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._learners.train_state import TrainState
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile")


class Logits(nn.Module):
    count: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.count, kernel_init=nn.initializers.zeros)(obs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cloning:
    network: Logits

    def init(self, key, obs):
        return TrainState.create(self.network.init(key, obs))

    def act(self, params, obs):
        return jnp.argmax(self.network.apply(params, obs), axis=1)

    def learn(self, state, key, data, weights, progress):
        def loss_fn(params):
            logits = self.network.apply(params, data.obs)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.action)
            return jnp.mean(weights * losses), losses

        (loss, losses), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return state.descend(grads, 0.1, 1.0), loss, losses


SPEC = AgentSpec(
    "cloning",
    Cloning,
    (NetworkSpec(Logits, Choices, lambda network: Choices(network.count)),),
    {"offline": lambda _, actions: Recipe("Cloning", Cloning(Logits(actions.count)), steps=100)},
)


def test_one_registry_entry_lets_an_agent_train_save_and_play(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(AGENTS, SPEC.name, SPEC)
    monkeypatch.chdir(tmp_path)
    obs = np.random.default_rng(0).normal(size=(500, 4))
    balancing = obs[:, 2] + obs[:, 3] > 0  # Pushes the way that the pole falls.
    ones = np.ones(len(obs))
    np.savez("log.npz", observations=obs, actions=balancing * 1, rewards=ones, terminals=ones)

    assert main(["offline", "log.npz", "--agent", "cloning", "--out", "out"]) == 0
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["agent"], summary["steps"]) == ("cloning", 100)
    policy = load_policy("out")
    assert policy.network == Logits(2)
    assert np.mean(policy.act(obs) == balancing) > 0.95

    assert main(["evaluate", "out", "--env", "CartPole-v0"]) == 0
    assert float(capsys.readouterr().out.split("seed 0:")[1]) > 100  # Random play gets 22.
