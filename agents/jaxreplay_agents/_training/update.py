"""One update, as every loop makes it: learn from a batch, and write back to its buffer."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay_agents._base.pytrees import select
from jaxreplay_agents._learners.agent import Agent
from jaxreplay_agents._learners.updates import anneal
from jaxreplay_agents._training.replay import rows_ranked_by_error


class Learner(Protocol):
    """What an update needs of a trainer."""

    @property
    def agent(self) -> Agent: ...
    @property
    def buffer(self) -> Any: ...
    @property
    def beta(self) -> ArrayLike: ...


class Write(NamedTuple):
    values: Any
    mask: jax.Array


class Lesson(NamedTuple):
    """What an update gives besides the agent's state."""

    learned: jax.Array
    loss: jax.Array  # 0 unless it learned.
    priorities: Write | None  # For each row.
    memories: Write | None  # For each step of each window.


def learn(
    trainer: Learner,
    state: Any,
    key: jax.Array,
    batch: jxr.Batch,
    progress: ArrayLike,
    ready: ArrayLike = True,
) -> tuple[Any, Lesson]:
    """Unless it is `ready` and the batch has a valid row, nothing changes."""
    weights = batch.importance_weights(anneal(trainer.beta, 1.0, progress))
    new, loss, errors, *memory = trainer.agent.learn(state, key, batch.data, weights, progress)
    # A mask, since under `vmap` a branch around the buffer would copy its store.
    learned = jnp.logical_and(ready, batch.valid.any())
    ranked = rows_ranked_by_error(trainer.buffer, batch)
    priorities = None if ranked is None else Write(errors, learned & ranked)
    memories = None
    if memory:
        memories = Write({"extras": memory[0]}, learned & batch.data.mask & ~batch.data.burn_in)
    lesson = Lesson(learned, jnp.where(learned, loss, 0), priorities, memories)
    return select(learned, new, state), lesson


def write_back(buffer: Any, state: Any, ids: jxr.Ids, lesson: Lesson) -> Any:
    if write := lesson.priorities:
        state = buffer.update_priorities(state, ids, write.values, mask=write.mask)
    if write := lesson.memories:
        steps = buffer.window_ids(state, ids)
        state = buffer.update_items(state, steps, write.values, mask=write.mask)
    return state
