"""Starting an agent from networks that were trained by an agent of another kind."""

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxreplay_agents._base.aliases import AgentState, Params
from jaxreplay_agents._learners.train_state import Optimizer, TrainState

_ONLY_IN_SAC = "params/log_std/"  # Other actors lack this layer.
_AFTER_A_WARM_START = (".anchor", ".is_warm")  # `init` leaves these fields of a state empty.


def is_same_kind(untrained: AgentState, state: AgentState) -> bool:
    """Returns whether the agent whose `init` gave `untrained` can go on from `state` as it is."""

    def shapes(tree: AgentState) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree_util.tree_leaves_with_path(tree)
        named = {jax.tree_util.keystr(path): jnp.shape(leaf) for path, leaf in leaves}
        return {name: named[name] for name in named if not name.startswith(_AFTER_A_WARM_START)}

    return shapes(untrained) == shapes(state)


def with_trained_params(untrained: TrainState, trained: Params, optimizer: Optimizer) -> TrainState:
    """Returns the `untrained` state, with the `trained` parameters and a new optimizer."""
    needed = _shapes(untrained.params)
    given = _shapes(trained)
    if needed != given:
        name = min(name for name in needed | given if needed.get(name) != given.get(name))
        raise ValueError(
            f"the network to start from has {name} as {given.get(name, 'nothing')}, but this "
            f"agent's has {needed.get(name, 'nothing')}. Give both the same network. A BC "
            "must have a horizon of 1."
        )
    layers = _by_name(trained)
    merged = {name: layers.get(name, array) for name, array in _by_name(untrained.params).items()}
    params = traverse_util.unflatten_dict(merged, sep="/")
    state = TrainState.create(params, optimizer, with_target=untrained.target_params is not None)
    return state._replace(support=untrained.support)


def _by_name(params: Params) -> dict[str, jax.Array]:
    """Returns the parameters by names such as "params/dense_0/kernel"."""
    return traverse_util.flatten_dict(params, sep="/")


def _shapes(params: Params) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the parameters that all kinds of agent have, by name."""
    arrays = _by_name(params)
    return {name: arrays[name].shape for name in arrays if not name.startswith(_ONLY_IN_SAC)}
