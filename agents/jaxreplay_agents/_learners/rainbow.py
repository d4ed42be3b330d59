"""Rainbow (Hessel et al., 2018): `DQN` with all of its options on."""

from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._learners.agent import network_of
from jaxreplay_agents._learners.dqn import DQN, online_recipe
from jaxreplay_agents._learners.networks import Q_NETWORK
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe, replace_fields


def _online_recipe(obs_shape: Shape, actions: Choices) -> Recipe:
    recipe = online_recipe(obs_shape, actions)._replace(
        title="Rainbow", replay="prioritized", alpha=0.5, n_step=3, epsilon=0.0, final_epsilon=0.0
    )
    network = network_of(recipe.agent).clone(dueling=True, value_scale=1.0, atoms=51, noise=0.5)
    # At a discount of 0.99, these bounds hold every return of rewards from -1 to 1.
    network = network.clone(min_value=-100.0, max_value=100.0)
    if not network.channels:
        network = network.clone(standardize=True)
        recipe = recipe._replace(steps=100_000, num_envs=8, noise_steps=20)
    return recipe._replace(agent=replace_fields(recipe.agent, network=network))


SPEC = AgentSpec("rainbow", DQN, (Q_NETWORK,), {"train": _online_recipe})
