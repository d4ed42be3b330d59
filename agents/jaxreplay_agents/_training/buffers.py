"""What the loops ask of a buffer."""

import itertools
import numbers

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.aliases import PlainBuffer, ReplayBuffer
from jaxreplay_agents._learners.agent import Agent, Recurrent
from jaxreplay_agents._learners.transitions import DEFAULT_GAMMA


def check_buffer(agent: Agent, buffer: ReplayBuffer, *, online: bool) -> None:
    """Raises if the agent would silently learn something else than the user described."""
    for source in _sources(buffer):
        _require_varied_batches(source, online)
        if isinstance(agent, Recurrent):
            _require_windows(agent, source)
    _require_one_gamma(agent, buffer)


def _require_varied_batches(source: PlainBuffer, online: bool) -> None:
    repeats = isinstance(source.sampler, jxr.Oldest | jxr.Highest | jxr.Lowest)
    if isinstance(source.sampler, jxr.Newest):
        repeats = not online  # Online, the newest steps are others in every iteration.
    if repeats:
        raise ValueError(
            f"the buffer draws by {source.sampler}, so every update would get the same batch. "
            "Give it a random sampler, as in jxr.fifo(capacity, sampler=jxr.Uniform())."
        )


def _require_windows(agent: Recurrent, source: PlainBuffer) -> None:
    view = view_of(source)
    if not isinstance(view, jxr.Sequences) or view.across_episodes:
        raise ValueError(
            f"{type(agent).__name__} learns from windows within an episode. Give it a "
            "jxr.TrajectoryBuffer with a view such as jxr.Sequences(16, period=8, burn_in=4)."
        )


def _require_one_gamma(agent: Agent, buffer: ReplayBuffer) -> None:
    """Raises unless the views agree on the discount, and the agent too if the user set its own."""
    gammas: dict[str, object] = {}
    agent_gamma = getattr(agent, "gamma", DEFAULT_GAMMA)  # A user's agent may have none.
    if not _is_default(agent_gamma):
        gammas["the agent"] = agent_gamma
    for number, source in enumerate(_sources(buffer), 1):
        view = view_of(source)
        if isinstance(view, jxr.NStep | jxr.Hindsight | jxr.Chunks):
            name = f"view {number}" if isinstance(buffer, jxr.Mixed) else "the buffer's view"
            gammas[name] = view.gamma

    for (name, gamma), (other_name, other) in itertools.pairwise(gammas.items()):
        if _differ(gamma, other):
            raise ValueError(
                f"{name} has gamma {gamma}, but {other_name} has {other}. A view discounts its own "
                "transitions, so give both the same, as in jxr.NStep(n, gamma=agent.gamma)."
            )


def view_of(buffer: object) -> object:
    """Returns the view of a trajectory buffer, and None for any other buffer."""
    return buffer.view if isinstance(buffer, jxr.TrajectoryBuffer) else None


def rows_ranked_by_error(buffer: ReplayBuffer, batch: jxr.Batch) -> jax.Array | None:
    """Returns which rows take TD errors as priorities, and do not hold the user's scores.

    It returns None if no row of this buffer can.
    """
    by_source = [_draws_by_error(source) for source in _sources(buffer)]
    if not any(by_source):
        return None
    if isinstance(batch, jxr.MixedBatch):
        return batch.valid & jnp.array(by_source)[batch.source]
    return batch.valid


def _sources(buffer: object) -> list[PlainBuffer]:
    """Returns the buffers inside any wrappers, in order."""
    if isinstance(buffer, jxr.Mixed):
        return [source for each in buffer.buffers for source in _sources(each)]
    if isinstance(buffer, jxr.Sharded):
        return _sources(buffer.buffer)
    # JAX also builds trainers around placeholders, such as the None of `in_axes`.
    return [buffer] if isinstance(buffer, jxr.Buffer | jxr.TrajectoryBuffer) else []


def _draws_by_error(buffer: PlainBuffer) -> bool:
    holds_scores = isinstance(buffer, jxr.Buffer) and isinstance(buffer.overflow, jxr.DropLowest)
    return isinstance(buffer.sampler, jxr.Prioritized | jxr.Weighted) and not holds_scores


def _is_default(gamma: object) -> bool:
    """Returns whether the user has left an agent's `gamma` alone."""
    if type(gamma) is float:
        return gamma is DEFAULT_GAMMA
    # JAX rebuilds a trainer around arrays, and an array no longer shows who set its value.
    return not _differ(gamma, DEFAULT_GAMMA)


def _differ(first: object, second: object) -> bool:
    """Returns whether two discounts differ. A traced one counts as different from a fixed one.

    It returns False where that cannot be told: for placeholders, and for two traced values.
    """
    number = numbers.Real | np.ndarray | jax.Array
    if not isinstance(first, number) or not isinstance(second, number):
        return False
    first_is_traced = isinstance(first, jax.core.Tracer)
    second_is_traced = isinstance(second, jax.core.Tracer)
    if first_is_traced or second_is_traced:
        return first_is_traced != second_is_traced
    return not np.allclose(np.asarray(first), np.asarray(second), rtol=1e-6, atol=0)
