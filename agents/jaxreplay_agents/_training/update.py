"""One update, as every loop makes it: learn from a batch, and write back to its buffer."""

from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import AgentState, ReplayBuffer, ReplayState
from jaxreplay_agents._base.trees import tree_where
from jaxreplay_agents._learners.agent import Agent
from jaxreplay_agents._learners.train_state import anneal
from jaxreplay_agents._training.buffers import rows_ranked_by_error


class UpdateSettings(Protocol):
    """What an update needs of a trainer."""

    @property
    def agent(self) -> Agent: ...
    @property
    def buffer(self) -> ReplayBuffer: ...
    @property
    def beta(self) -> ArrayLike: ...


class MaskedWrite(NamedTuple):
    """Values to write to a buffer, where `mask` is true."""

    values: PyTree
    mask: jax.Array


class UpdateResult(NamedTuple):
    """What an update gives besides the agent's state."""

    learned: jax.Array  # bool[]
    loss: jax.Array  # float32[], 0 unless it learned
    priorities: MaskedWrite | None  # [batch], or None if the buffer takes no TD errors
    memories: MaskedWrite | None  # [batch, time], or None unless the agent is recurrent


def learn(
    trainer: UpdateSettings,
    state: AgentState,
    key: jax.Array,
    batch: jxr.Batch,
    progress: ArrayLike,
    ready: ArrayLike = True,
) -> tuple[AgentState, UpdateResult]:
    """Returns the agent's state after one update, and what there is to write back.

    Nothing changes unless `ready` is true and the batch has a valid row.
    """
    weights = batch.importance_weights(anneal(trainer.beta, 1.0, progress))
    outputs = trainer.agent.learn(state, key, batch.data, weights, progress)
    new_state, loss, errors, *new_memories = outputs  # Only a recurrent agent returns a fourth.
    # This is used as a mask, since under `vmap` a branch around the buffer would copy its store.
    learned = jnp.logical_and(ready, batch.valid.any())

    priorities = None
    takes_error = rows_ranked_by_error(trainer.buffer, batch)
    if takes_error is not None:
        priorities = MaskedWrite(errors, learned & takes_error)

    memories = None
    if new_memories:
        is_fresh = learned & batch.data.mask & ~batch.data.burn_in
        memories = MaskedWrite({"extras": new_memories[0]}, is_fresh)

    result = UpdateResult(learned, jnp.where(learned, loss, 0), priorities, memories)
    return tree_where(learned, new_state, state), result


def write_back(
    buffer: ReplayBuffer, state: ReplayState, ids: jxr.Ids, result: UpdateResult
) -> ReplayState:
    """Returns the buffer's state with an update's priorities and memories."""
    if result.priorities is not None:
        errors, mask = result.priorities
        state = buffer.update_priorities(state, ids, errors, mask=mask)
    if result.memories is not None:
        fields, mask = result.memories
        step_ids = cast(jxr.TrajectoryBuffer, buffer).window_ids(state, ids)
        state = buffer.update_items(state, step_ids, fields, mask=mask)
    return state


def write_back_on_host(replay: jxr.Stateful, ids: jxr.Ids, result: UpdateResult) -> None:
    """Writes an update's priorities and memories to a `Stateful`."""
    if result.priorities is not None:
        errors, mask = result.priorities
        replay.update_priorities(ids, errors, mask=mask)
    if result.memories is not None:
        fields, mask = result.memories
        replay.update_items(replay.window_ids(ids), fields, mask=mask)
