"""`Episodes`, the one structure that every reader gives, and how rows become it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base.checks import field_names
from jaxreplay._base.pytrees import PyTree
from jaxreplay._base.records import Step
from jaxreplay.datasets import _columns, _fill


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Logged episodes, on the host. `len()` is their number. Made by `load` or `from_arrays`.

    Attributes:
        steps: NumPy arrays of `[transitions, ...]`, episode after episode. An episode's last step
            is either terminated or truncated, and each other step's `next_obs` is the next `obs`.
        returns: `float64[episodes]`, the sum of each episode's logged rewards.
        rows: How many rows were logged. `rows - transitions` of them start no step, since the log
            does not say what followed them, or their episode had already ended.
    """

    steps: Step
    returns: np.ndarray
    rows: int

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
        return with_steps(split(logged))

    def __len__(self) -> int:
        return len(self.returns)

    def __repr__(self) -> str:
        return (
            f"<Episodes: {len(self):,} episodes, {self.rows:,} rows, "
            f"{self.transitions:,} transitions, mean return {self.mean_return:.6g}>"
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
        return {
            "episodes": len(self),
            "terminated": int(self.steps.terminated.sum()),
            "steps": self.rows,
            "transitions": self.transitions,
            "mean_return": self.mean_return,
            "min_return": float(self.returns.min()),
            "max_return": float(self.returns.max()),
            "fields": _types(self.steps),
        }

    def fill(
        self,
        buffer: Any,
        *,
        priority: ArrayLike | None = None,
        key: Array | None = None,
        allow_loss: bool = False,
    ) -> Any:
        """A new state of a `Buffer` or `TrajectoryBuffer` that holds every step.

        Args:
            priority: A scalar or `[transitions]`, as for `add`.
            key: Needed by `Reservoir` alone.
            allow_loss: If true, steps that do not fit or are refused are left to the buffer's own
                rules, and counted in its `stats`. Otherwise they raise `ValueError`.
        """
        return _fill.fill(buffer, self.steps, priority, key, allow_loss)


def split(logged: Step) -> Episodes:
    """Cuts checked columns into episodes. `logged.next_obs` may be None."""
    terminated = logged.terminated
    ends = terminated | logged.truncated
    ends[-1] = True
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
        ends[:-1] |= _jumps(logged.obs, logged.next_obs)
        steps = logged._replace(truncated=ends & ~terminated)
    starts = np.flatnonzero(np.roll(ends, 1))
    return Episodes(steps, np.add.reduceat(logged.reward, starts, dtype=np.float64), len(ends))


def join(parts: Mapping[str, Episodes]) -> Episodes:
    """The parts, one after another. Their names serve in errors."""
    if not parts:
        raise ValueError("it holds no episode.")
    (first_name, first), *others = parts.items()
    if not others:
        return first
    types = _types(first.steps)
    for name, part in others:
        if (difference := _difference(_types(part.steps), types)) is not None:
            raise ValueError(f"{name} has {difference[0]}, but {first_name} has {difference[1]}.")
    steps = [part.steps for part in parts.values()]
    return Episodes(
        jax.tree.map(lambda *columns: np.concatenate(columns), *steps),
        np.concatenate([part.returns for part in parts.values()]),
        sum(part.rows for part in parts.values()),
    )


def gather(read: Callable[[Any], Episodes], names: Sequence[Any]) -> Episodes:
    """Reads a file's episodes one by one, with a progress bar if that takes long."""
    from tqdm import tqdm

    with tqdm(names, unit=" episodes", delay=2, leave=False) as bar:
        return join({f"episode {name}": read(name) for name in bar})


def with_steps(episodes: Episodes) -> Episodes:
    if episodes.transitions == 0:
        raise ValueError("there is no transition: every episode is cut short after one row.")
    return episodes


def _jumps(obs: PyTree, next_obs: PyTree) -> np.ndarray:
    """bool[rows - 1]: where a row's `next_obs` is not the next row's `obs`."""
    if (difference := _difference(_types({"obs": next_obs}), _types({"obs": obs}))) is not None:
        raise ValueError(f"the next observations have {difference[0]}, but not {difference[1]}.")
    differs = jax.tree.map(
        lambda now, then: (now[1:] != then[:-1]).any(axis=tuple(range(1, now.ndim))), obs, next_obs
    )
    return np.any(jax.tree.leaves(differs), axis=0)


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
