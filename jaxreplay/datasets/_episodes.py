"""`Episodes`, the one structure that every reader gives, and how logged rows become it."""

import functools
from dataclasses import dataclass, replace
from typing import TypeVar, overload

import jax
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base.records import Step
from jaxreplay._buffers.replay import Replay
from jaxreplay._buffers.state import State
from jaxreplay._common.disk import PathLike
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host.stateful import Stateful
from jaxreplay._wrappers.mixed import Mixed
from jaxreplay.datasets import _collect, _columns, _fill, _holdout, _save, _statistics
from jaxreplay.datasets._episode_data import EpisodeData, count_episodes_with_steps
from jaxreplay.datasets._fill import StepBuffer
from jaxreplay.datasets._summary import Summary, summarize
from jaxreplay.datasets._texts import TextTable

S = TypeVar("S", bound=State)

NO_TRANSITION = "there is no transition: every episode is cut short after one row."


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(EpisodeData):
    """Logged episodes, on the host. `len()` is their number.

    Make them with `load`, `from_arrays` or `from_buffer`.

    Attributes:
        steps: NumPy arrays of `[transitions, ...]`, episode after episode. An episode's last step
            is either terminated or truncated, and each other step's `next_obs` is the next `obs`.
        returns: `float64[episodes]`, the sum of each episode's logged rewards.
        rows: How many rows were logged. `rows - transitions` of them start no step, since the log
            does not say what followed them, or their episode had already ended.
        has_rewards: False if a log had none, so that its steps' rewards are 0.
        missing: Sentences that name what the source should have held and did not, such as the
            rest of a partial download. `save` records them.
        texts: A list for each column of text in `steps.extras`, which holds indices into it.
    """

    @classmethod
    def from_arrays(
        cls,
        *,
        obs: PyTree,
        action: PyTree,
        reward: npt.ArrayLike,
        next_obs: PyTree = None,
        terminated: npt.ArrayLike | None = None,
        truncated: npt.ArrayLike | None = None,
        extras: PyTree = None,
    ) -> "Episodes":
        """Returns the episodes in columns that have one row a step, in order of time.

        An episode ends at either flag, at the last row, and wherever `obs` is not the previous
        `next_obs`. Without `next_obs`, the next row's `obs` serves, so the last row of a truncated
        episode gives no step. `obs`, `action`, `next_obs` and `extras` may be pytrees. A dict of
        `extras` may have columns of text, which become indices into `texts`.
        """
        rows = _columns.count_rows("obs", obs)
        text_table = TextTable()

        def optional_arrays(name: str, values: PyTree) -> PyTree:
            return None if values is None else _columns.as_arrays(name, values, rows)

        def optional_flags(name: str, values: npt.ArrayLike | None) -> np.ndarray:
            return np.zeros(rows, bool) if values is None else _columns.as_flags(name, values, rows)

        logged = Step(
            obs=_columns.as_arrays("obs", obs, rows),
            action=_columns.as_arrays("action", action, rows),
            reward=_columns.as_floats("reward", reward, rows),
            next_obs=optional_arrays("next_obs", next_obs),
            terminated=optional_flags("terminated", terminated),
            truncated=optional_flags("truncated", truncated),
            extras=optional_arrays("extras", text_table.encode(extras)),
        )
        episodes = episodes_from_rows(logged)
        if not episodes.transitions:
            raise ValueError(NO_TRANSITION)
        return replace(episodes, texts=text_table.texts)

    @classmethod
    def from_buffer(
        cls,
        buffer: StepBuffer | Mixed | Stateful,
        state: State | tuple[State, ...] | None = None,
        *,
        num_envs: int | None = None,
        source: int | None = None,
        unrelated: bool = False,
    ) -> "Episodes":
        """Returns the `Step`s that a `Buffer`, `TrajectoryBuffer` or `SequenceBuffer` holds.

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
        steps = _collect.read_steps(buffer, state, num_envs, unrelated)
        episodes = cls.from_arrays(**steps._asdict())
        return replace(episodes, missing=_collect.describe_removed(buffer, state))

    def __repr__(self) -> str:
        returns = f"mean return {self.mean_return:.6g}" if self.has_rewards else "no rewards"
        return (
            f"<Episodes: {len(self):,} episodes, {self.rows:,} rows, "
            f"{self.transitions:,} transitions, {returns}>"
        )

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    @property
    def example(self) -> Step:
        """A copy of the first step, from which to make a state or a `Stateful`."""
        return jax.tree.map(lambda column: column[0].copy(), self.steps)

    def statistics(self) -> dict[str, PyTree]:
        """Returns `{"obs": ..., "action": ...}`, with a `Statistics` for each of their arrays.

        They are over the steps. An image has None in their place.
        """
        return _statistics.of_steps(self.steps)

    def summary(self) -> Summary:
        """Returns counts, returns and each field's type, as plain values.

        Its `steps` is the number of logged rows.
        """
        return summarize([self])

    def holdout(self, fraction: float, seed: int = 0) -> tuple["Episodes", "Episodes"]:
        """Returns `(train, validation)`, of whole episodes in their order. Both are copies.

        `validation` has that fraction of the episodes, drawn at random, and each side at least
        one. An episode that gave no step goes to `train`.
        """
        _holdout.check_arguments(fraction, seed)
        count = count_episodes_with_steps(self)
        for_training, for_validation = _holdout.draw(count, fraction, seed)
        return _holdout.select(self, for_training), _holdout.select(self, for_validation)

    @overload
    def fill(
        self,
        buffer: Replay[S],
        *,
        priority: ArrayLike | None = None,
        key: Array | None = None,
        allow_loss: bool = False,
        source: int = 0,
    ) -> S: ...

    @overload
    def fill(
        self,
        buffer: Stateful,
        *,
        priority: ArrayLike | None = None,
        key: Array | None = None,
        allow_loss: bool = False,
        source: int = 0,
    ) -> Stateful: ...

    def fill(
        self,
        buffer: Replay[S] | Stateful,
        *,
        priority: ArrayLike | None = None,
        key: Array | None = None,
        allow_loss: bool = False,
        source: int = 0,
    ) -> S | Stateful:
        """Returns a new state of the buffer that holds every step.

        It takes a `Buffer`, `TrajectoryBuffer` or `SequenceBuffer`. Given a new `Stateful` of one,
        on any storage, this fills and returns that.

        Args:
            priority: A scalar or `[transitions]`, as for `add`.
            key: Needed by `Reservoir` alone.
            allow_loss: If true, steps that do not fit or are refused are left to the buffer's own
                rules, and counted in its `stats`. Otherwise they raise `ValueError`.
            source: Which buffer to fill, in a `Stateful` of a `Mixed`. Only that one must be new.
        """
        if isinstance(buffer, Stateful):
            return _fill.fill_stateful(buffer, self.steps, priority, key, allow_loss, source)
        return _fill.fill_new_state(buffer, self.steps, priority, key, allow_loss, source)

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


def episodes_from_rows(logged: Step, keep_last_row: bool = False) -> Episodes:
    """Returns the episodes in checked columns. Their `next_obs` and `reward` may be None."""
    rows = len(logged.terminated)
    has_rewards = logged.reward is not None
    if not has_rewards:
        logged = logged._replace(reward=np.zeros(rows, np.float32))

    is_end = logged.terminated | logged.truncated
    is_end[-1] = True
    if logged.next_obs is None and keep_last_row:
        gives_no_step = np.zeros(rows, bool)
        steps = _steps_of_every_row(logged, is_end)
    elif logged.next_obs is None:
        gives_no_step = is_end & ~logged.terminated
        steps = _steps_to_next_rows(logged, gives_no_step)
    else:
        is_end[:-1] |= _columns.find_jumps(logged.obs, logged.next_obs)
        gives_no_step = np.zeros(rows, bool)
        steps = _steps_to_logged_next_obs(logged, is_end)

    first_rows = np.flatnonzero(np.roll(is_end, 1))
    returns = np.add.reduceat(logged.reward, first_rows, dtype=np.float64)
    stepless = tuple(np.flatnonzero(gives_no_step[first_rows]).tolist())
    return Episodes(steps, returns, rows, has_rewards, _stepless=stepless)


def _steps_to_next_rows(logged: Step, gives_no_step: np.ndarray) -> Step:
    """Returns the steps of a log without `next_obs`, which each lead to the next row's `obs`."""
    step_rows = np.flatnonzero(~gives_no_step)
    # Nothing is bootstrapped from a terminal step's `next_obs`, so its own `obs` stands in.
    next_rows = np.where(logged.terminated[step_rows], step_rows, step_rows + 1)
    return _columns.take_rows(logged, step_rows)._replace(
        next_obs=_columns.take_rows(logged.obs, next_rows),
        truncated=gives_no_step[next_rows],
    )


def _steps_of_every_row(logged: Step, is_end: np.ndarray) -> Step:
    """Returns a step for each row of a log without `next_obs`. A last row leads to itself."""
    rows = np.arange(len(is_end))
    next_rows = np.where(is_end, rows, rows + 1)
    return logged._replace(
        next_obs=_columns.take_rows(logged.obs, next_rows),
        truncated=is_end & ~logged.terminated,
    )


def _steps_to_logged_next_obs(logged: Step, is_end: np.ndarray) -> Step:
    """Returns the steps of a log that has `next_obs`, in which every row is a step."""
    make_exact = functools.partial(_copy_from_next_obs, np.flatnonzero(~is_end))
    obs = jax.tree.map(make_exact, logged.obs, logged.next_obs)
    return logged._replace(obs=obs, truncated=is_end & ~logged.terminated)


def _copy_from_next_obs(rows: np.ndarray, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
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
