"""`TrajectoryBuffer`: steps in time order, sampled through a view."""

from dataclasses import KW_ONLY, dataclass, field

from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.records import Step
from jaxreplay._base.stats import TrajectoryStats
from jaxreplay._buffers import changes
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.replay import (
    SupportsEpisodes,
    SupportsTake,
    check_and_offer,
    check_capacity_and_sampler,
    checked_engine,
)
from jaxreplay._buffers.rows import Rows
from jaxreplay._buffers.state import TrajectoryState
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay._parts.sampler_base import Sampler
from jaxreplay._parts.samplers import Uniform
from jaxreplay._parts.view_base import View
from jaxreplay._parts.views import NStep


@named_scopes
@pytree_dataclass
@dataclass(frozen=True, repr=False)
class TrajectoryBuffer(SupportsTake[TrajectoryState], SupportsEpisodes):
    """Stores the `Step`s of `num_envs` environments, with each observation stored once.

    `init` takes one step of one environment. `sample` picks steps, and the view turns each into a
    `Transition`, a `Chunk` or a `Window`. Steps are removed only by being overwritten, so there is
    no `pop` or `evict`.

    Args:
        capacity: The maximum number of observations, rounded down to a multiple of `num_envs`. An
            episode of T steps takes T + 1.
        num_envs: The number of parallel environments.
        view: `NStep`, `Chunks`, `Sequences` or `Hindsight`.
        sampler: How steps are chosen, among those that the view can show.
    """

    capacity: int = field(metadata=STATIC)
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    num_envs: int = field(default=1, metadata=STATIC)
    view: View = NStep()  # noqa: RUF009

    def __post_init__(self) -> None:
        capacity = check_capacity_and_sampler(self.capacity, self.sampler)
        checks.part("view", self.view, View, "jxr.NStep(3)")
        num_envs = checks.whole_number("num_envs", self.num_envs)
        window = self.view._window
        num_obs = window.before + (window.after or 0) + 2  # The drawn step has two.
        if capacity < num_envs * num_obs:
            raise ValueError(
                f"capacity is {capacity}, but one window of this view takes {num_obs} "
                f"observations, so num_envs={num_envs} needs at least {num_envs * num_obs}."
            )
        vars(self).update(num_envs=num_envs, capacity=capacity - capacity % num_envs)

    def add(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        env: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> TrajectoryState:
        """Returns the state with steps added, of shape [num_envs, ...] or [time, num_envs, ...].

        With one environment, a step may have no leading axis. An open episode is marked truncated
        if `obs` differs from its last `next_obs` by more than rounding, or if the step is refused.

        Args:
            env: One environment, to which alone the steps go. They are then one step, or [time,
                ...]. It may also be one environment for each of [n, ...] steps.
            mask: Steps where it is false are skipped. `mask`, `priority` and `version` are scalars
                or have one value per step.
            priority: As in `Buffer.add`. It sets how often this step is drawn.
            version: The policy version. Defaults to the current one.
            key: Not used.
        """
        rows = Rows(steps, mask, priority, version, route=env)
        state, _ = check_and_offer(self._engine, state, rows, key)
        return state

    def offer(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        env: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[TrajectoryState, Receipt]:
        """Like `add`, but returns `(state, receipt)`. The `Receipt` has the steps on one axis."""
        rows = Rows(steps, mask, priority, version, route=env)
        return check_and_offer(self._engine, state, rows, key)

    def end_episodes(
        self, state: TrajectoryState, mask: ArrayLike | None = None
    ) -> TrajectoryState:
        """Returns the state with open episodes truncated. `mask`, bool[num_envs], picks some."""
        engine = checked_engine(self, state)
        return engine.change(state, changes.end_episodes(engine, mask))

    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        """Returns `Stats` in steps, plus `cuts`: how many open episodes the buffer truncated."""
        core = self._core
        core.check_state(state)
        return core.stats(state)

    @property
    def _core(self) -> TrajectoryCore:
        return TrajectoryCore(self.capacity, self.sampler, self.num_envs, self.view)

    @property
    def _engine(self) -> Engine[TrajectoryState]:
        return Engine(self._core)
