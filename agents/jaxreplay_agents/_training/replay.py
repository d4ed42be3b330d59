"""What the loops ask of a buffer."""

import itertools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._learners.agent import Recurrent
from jaxreplay_agents._learners.updates import GAMMA


def check_buffer(agent: Any, buffer: Any, *, online: bool) -> None:
    """Raises if the agent would silently learn something else than the user described."""
    # Online, the newest steps are others in every iteration.
    fixed = (jxr.Oldest, jxr.Highest, jxr.Lowest, *(() if online else (jxr.Newest,)))
    gammas = {}
    for number, source in enumerate(_sources(buffer), 1):
        if isinstance(source.sampler, fixed):
            raise ValueError(
                f"the buffer draws by {source.sampler}, so every update would get the same batch. "
                "Give it a random sampler, as in jxr.fifo(capacity, sampler=jxr.Uniform())."
            )
        view = source.view if isinstance(source, jxr.TrajectoryBuffer) else None
        if isinstance(agent, Recurrent) and (
            not isinstance(view, jxr.Sequences) or view.across_episodes
        ):
            raise ValueError(
                f"{type(agent).__name__} learns from windows within an episode. Give it a "
                "jxr.TrajectoryBuffer with a view such as jxr.Sequences(16, period=8, burn_in=4)."
            )
        if isinstance(view, jxr.NStep | jxr.Hindsight):
            name = f"view {number}" if isinstance(buffer, jxr.Mixed) else "the buffer's view"
            gammas[name] = view.gamma
    if not _is_default(gamma := getattr(agent, "gamma", GAMMA)):  # A user's agent may have none.
        gammas = {"the agent": gamma} | gammas
    for (name, gamma), (other_name, other) in itertools.pairwise(gammas.items()):
        if _differ(gamma, other):
            raise ValueError(
                f"{name} has gamma {gamma}, but {other_name} has {other}. A view discounts its own "
                "transitions, so give both the same, as in jxr.NStep(n, gamma=agent.gamma)."
            )


def rows_ranked_by_error(buffer: Any, batch: jxr.Batch) -> jax.Array | None:
    """The rows whose priorities are TD errors, and not the user's scores. None if no row can be."""
    wanted = [_draws_by_error(source) for source in _sources(buffer)]
    if not any(wanted):
        return None
    if isinstance(batch, jxr.MixedBatch):
        return batch.valid & jnp.array(wanted)[batch.source]
    return batch.valid


def _sources(buffer: Any) -> list[jxr.Buffer | jxr.TrajectoryBuffer]:
    if isinstance(buffer, jxr.Mixed):
        return [source for each in buffer.buffers for source in _sources(each)]
    if isinstance(buffer, jxr.Sharded):
        return _sources(buffer.buffer)
    # JAX also builds trainers around placeholders, such as the None of `in_axes`.
    return [buffer] if isinstance(buffer, jxr.Buffer | jxr.TrajectoryBuffer) else []


def _draws_by_error(buffer: jxr.Buffer | jxr.TrajectoryBuffer) -> bool:
    scored = isinstance(buffer, jxr.Buffer) and isinstance(buffer.overflow, jxr.DropLowest)
    return isinstance(buffer.sampler, jxr.Prioritized | jxr.Weighted) and not scored


def _is_default(gamma: Any) -> bool:
    """JAX rebuilds a trainer around arrays, and an array no longer shows who set its value."""
    if type(gamma) is float:
        return gamma is GAMMA
    return not _differ(gamma, GAMMA)


def _differ(first: Any, second: Any) -> bool:
    """False where it cannot be told: for placeholders, and for two traced values."""
    if not all(isinstance(each, numbers.Real | np.ndarray | jax.Array) for each in (first, second)):
        return False
    if any(traced := [isinstance(each, jax.core.Tracer) for each in (first, second)]):
        return not all(traced)
    return not np.allclose(first, second, rtol=1e-6, atol=0)
