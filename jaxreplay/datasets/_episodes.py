"""`Episodes`, the one structure that every reader gives, and how rows become it."""

import functools
from collections.abc import Generator, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base.items import field_names
from jaxreplay._base.matching import observations_match
from jaxreplay._base.records import Step
from jaxreplay._common.disk import PathLike
from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _collect, _columns, _fill, _holdout, _save
from jaxreplay.datasets._origins import Origin, join_origins

NO_TRANSITION = "there is no transition: every episode is cut short after one row."


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Logged episodes, on the host. `len()` is their number.

    Made by `load`, `from_arrays` or `from_buffer`.

    Attributes:
        steps: NumPy arrays of `[transitions, ...]`, episode after episode. An episode's last step
            is either terminated or truncated, and each other step's `next_obs` is the next `obs`.
        returns: `float64[episodes]`, the sum of each episode's logged rewards.
        rows: How many rows were logged. `rows - transitions` of them start no step, since the log
            does not say what followed them, or their episode had already ended.
        has_rewards: False if a log had none, so that its steps' rewards are 0.
        missing: Sentences that name what the source should have held and did not, such as the
            rest of a partial download. `save` records them.
    """

    steps: Step
    returns: np.ndarray
    rows: int
    has_rewards: bool = True
    _: KW_ONLY
    missing: tuple[str, ...] = ()
    _origins: tuple[Origin | None, ...] = ()  # For `save`: one an episode, if any is Minari's.
    _stepless: tuple[int, ...] = ()  # For `holdout`: the episodes whose one row gave no step.

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: PyTree,
        action: PyTree,
        reward: Any,
        next_obs: PyTree = None,
        terminated: Any = None,
        truncated: Any = None,
        extras: PyTree = None,
    ) -> "Episodes":
        """Episodes from columns with one row a step, in order of time.

        An episode ends at either flag, at the last row, and wherever `obs` is not the previous
        `next_obs`. Without `next_obs`, the next row's `obs` serves, so the last row of a truncated
        episode gives no step. `obs`, `action`, `next_obs` and `extras` may be pytrees.
        """
        rows = _columns.count_rows("obs", obs)

        def flags(name: str, values: Any) -> np.ndarray:
            return np.zeros(rows, bool) if values is None else _columns.flags(name, values, rows)

        logged = Step(
            obs=_columns.fields("obs", obs, rows),
            action=_columns.fields("action", action, rows),
            reward=_columns.rewards("reward", reward, rows),
            next_obs=None if next_obs is None else _columns.fields("next_obs", next_obs, rows),
            terminated=flags("terminated", terminated),
            truncated=flags("truncated", truncated),
            extras=None if extras is None else _columns.fields("extras", extras, rows),
        )
        if not (episodes := split(logged)).transitions:
            raise ValueError(NO_TRANSITION)
        return episodes

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        state: Any = None,
        *,
        num_envs: int | None = None,
        source: int | None = None,
        unrelated: bool = False,
    ) -> "Episodes":
        """The `Step`s that a `Buffer`, `TrajectoryBuffer` or `SequenceBuffer` holds.

        They come episode by episode, whatever the buffer's view. An episode that is still open, or
        whose next step has left, is truncated, and its return is that of the steps that are held.
        A `Stateful` takes no state.

        Args:
            num_envs: For a `Buffer`, how many environments filled it. By default the observations
                tell which step continues which.
            source: Which buffer of a `Mixed` to read.
            unrelated: If true, each step is an episode of its own.

        Raises:
            ValueError: If the steps contradict `num_envs`, or their episodes cannot be known.
        """
        buffer, state = _collect.unwrap(buffer, state, source)
        steps = _collect.collect(buffer, state, num_envs, unrelated)
        episodes = cls.from_arrays(**steps._asdict())
        return replace(episodes, missing=_collect.describe_removed(buffer, state))

    def __len__(self) -> int:
        return len(self.returns)

    def __repr__(self) -> str:
        returns = f"mean return {self.mean_return:.6g}" if self.has_rewards else "no rewards"
        return (
            f"<Episodes: {len(self):,} episodes, {self.rows:,} rows, "
            f"{self.transitions:,} transitions, {returns}>"
        )

    @property
    def transitions(self) -> int:
        """The length of `steps`."""
        return len(self.steps.reward)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def summary(self) -> dict[str, Any]:
        """Counts, returns and each field's type, as plain values. `steps` is the logged rows."""
        return summarize([self])

    def holdout(self, fraction: float, seed: int = 0) -> tuple["Episodes", "Episodes"]:
        """Returns `(train, validation)`, of whole episodes in their order. Both are copies.

        `validation` has that fraction of the episodes, drawn at random, and each side at least
        one. An episode that gave no step goes to `train`.
        """
        _holdout.check_arguments(fraction, seed)
        sides = _holdout.draw(_holdout.count_episodes(self), fraction, seed)
        (train,), (validation,) = (_holdout.select([self], side) for side in sides)
        return train, validation

    def fill(
        self,
        buffer: Any,
        *,
        priority: ArrayLike | None = None,
        key: Array | None = None,
        allow_loss: bool = False,
        source: int = 0,
    ) -> Any:
        """A new state of a `Buffer`, `TrajectoryBuffer` or `SequenceBuffer` that holds every step.

        Given a new `Stateful` of one, on any storage, this fills and returns that.

        Args:
            priority: A scalar or `[transitions]`, as for `add`.
            key: Needed by `Reservoir` alone.
            allow_loss: If true, steps that do not fit or are refused are left to the buffer's own
                rules, and counted in its `stats`. Otherwise they raise `ValueError`.
            source: Which buffer to fill, in a `Stateful` of a `Mixed`. Only that one must be new.
        """
        return _fill.fill(buffer, self.steps, priority, key, allow_loss, source)

    def save(self, path: PathLike) -> None:
        """Writes a Minari data set to a new folder, from which `load` gives the same episodes.

        Episodes that were read from Minari keep its metadata, as far as their steps are unchanged.
        Their `infos`, seeds and 64-bit values are copied from its files. A `RuntimeWarning` names
        any that cannot be. The folder appears whole or not at all.

        Raises:
            FileExistsError: If `path` holds anything.
            ValueError: If `path` is among Minari's data sets, and is no name that Minari can list.
        """
        _save.save(path, [self], self.missing, allow_partial=True)


def split(logged: Step) -> Episodes:
    """Cuts checked columns into episodes. `logged.next_obs` and `logged.reward` may be None."""
    if not (has_rewards := logged.reward is not None):
        logged = logged._replace(reward=np.zeros(len(logged.terminated), np.float32))
    terminated = logged.terminated
    ends = terminated | logged.truncated
    ends[-1] = True
    lacks_next = np.zeros_like(ends)
    if logged.next_obs is None:
        lacks_next = ends & ~terminated
        kept = np.flatnonzero(~lacks_next)
        # Nothing is bootstrapped from a terminal step's `next_obs`, so its own `obs` stands in.
        following = np.where(terminated[kept], kept, kept + 1)
        steps = jax.tree.map(lambda column: column[kept], logged)._replace(
            next_obs=jax.tree.map(lambda column: column[following], logged.obs),
            truncated=lacks_next[following],
        )
    else:
        ends[:-1] |= jumps(logged.obs, logged.next_obs)
        join_rows = functools.partial(_continued, np.flatnonzero(~ends))
        obs = jax.tree.map(join_rows, logged.obs, logged.next_obs)
        steps = logged._replace(obs=obs, truncated=ends & ~terminated)
    starts = np.flatnonzero(np.roll(ends, 1))
    returns = np.add.reduceat(logged.reward, starts, dtype=np.float64)
    stepless = tuple(np.flatnonzero(lacks_next[starts]).tolist())
    return Episodes(steps, returns, len(ends), has_rewards, _stepless=stepless)


def alike(parts: Iterable[tuple[str, Episodes]]) -> Generator[Episodes, None, None]:
    """Yields the parts, and checks that each has the first one's fields, and rewards if it does.

    Their names serve in errors.
    """
    first = None
    for name, part in parts:
        types = _types(part.steps)
        first = first or (name, types, part.has_rewards)
        first_name, first_types, first_has_rewards = first
        if (difference := _difference(types, first_types)) is not None:
            raise ValueError(f"{name} has {difference[0]}, but {first_name} has {difference[1]}.")
        if part.has_rewards != first_has_rewards:
            having, lacking = (name, first_name) if part.has_rewards else (first_name, name)
            raise ValueError(
                f"{having} has rewards, but {lacking} has none. Give its column of rewards a usual "
                'name. To read all without rewards, for imitation, pass fields={"reward": None} '
                "(--fields reward=)."
            )
        yield part


def join(source: Iterable[Episodes]) -> Episodes:
    """Parts with the same fields, one after another."""
    if len(parts := list(source)) == 1:
        return parts[0]
    count, rows = sum(part.transitions for part in parts), sum(part.rows for part in parts)
    steps = jax.tree.map(
        lambda like: np.empty((count, *like.shape[1:]), like.dtype), parts[0].steps
    )
    returns = np.concatenate([part.returns for part in parts])
    whole = Episodes(steps, returns, rows, parts[0].has_rewards)
    missing = tuple(dict.fromkeys(text for part in parts for text in part.missing))
    whole = replace(
        whole, missing=missing, _origins=join_origins(parts), _stepless=_join_stepless(parts)
    )
    while parts:  # Each is freed once it is copied, so that the steps are never held twice.
        part = parts.pop()
        for into, column in zip(*map(jax.tree.leaves, (steps, part.steps)), strict=True):
            into[count - part.transitions : count] = column
        count -= part.transitions
    return whole


def _join_stepless(parts: list[Episodes]) -> tuple[int, ...]:
    stepless: list[int] = []
    first = 0
    for part in parts:
        stepless += [first + episode for episode in _holdout.stepless(part)]
        first += len(part)
    return tuple(stepless)


def summarize(parts: Iterable[Episodes]) -> dict[str, Any]:
    counts, each, has_rewards = np.zeros(4, np.int64), [], True
    for part in parts:
        counts += len(part), part.steps.terminated.sum(), part.rows, part.transitions
        each.append(part.returns)
        has_rewards &= part.has_rewards
    returns = np.concatenate(each)
    return {
        **dict(
            zip(("episodes", "terminated", "steps", "transitions"), counts.tolist(), strict=True)
        ),
        **({} if has_rewards else {"has_rewards": False}),
        "mean_return": float(returns.mean()),
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
        "fields": _types(part.steps),
    }


def jumps(obs: PyTree, next_obs: PyTree) -> np.ndarray:
    """bool[rows - 1]: where a row's `next_obs` is not the next row's `obs`."""
    if (difference := _difference(_types({"obs": next_obs}), _types({"obs": obs}))) is not None:
        raise ValueError(f"the next observations have {difference[0]}, but not {difference[1]}.")
    reached = jax.tree.map(lambda column: column[:-1], next_obs)
    following = jax.tree.map(lambda column: column[1:], obs)
    return ~observations_match(reached, following, np)


def _continued(rows: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Returns `obs`, in which the row after each of `rows` is exactly that row's `next_obs`.

    They may differ by rounding, and a trajectory buffer or a saved data set keeps only the first.
    """
    differs = (obs[1:] != next_obs[:-1]).any(axis=tuple(range(1, obs.ndim)))
    rounded = rows[differs[rows]]
    if not len(rounded):
        return obs
    obs = obs.copy()
    obs[rounded + 1] = next_obs[rounded]
    return obs


def _types(columns: Step | dict[str, PyTree]) -> dict[str, str]:
    """Such as `{"obs": "float32[4]", "reward": "float32"}`."""
    named = columns._asdict() if isinstance(columns, Step) else columns
    return {
        field: f"{leaf.dtype}{list(leaf.shape[1:]) or ''}"
        for name, tree in named.items()
        for field, leaf in zip(field_names(tree, name), jax.tree.leaves(tree), strict=True)
    }


def _difference(*types: dict[str, str]) -> list[str] | None:
    """How each of two sets of fields has the first one in which they differ."""
    for field in types[0] | types[1]:
        if types[0].get(field) != types[1].get(field):
            return [
                f"{field} as {side[field]}" if field in side else f"no {field}" for side in types
            ]
    return None
