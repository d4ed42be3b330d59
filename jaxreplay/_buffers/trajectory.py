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
from jaxreplay._buffers.changes import Windowed, checked
from jaxreplay._buffers.replay import Taking, check_common, offer
from jaxreplay._buffers.state import TrajectoryState
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay._parts.samplers import Sampler, Uniform
from jaxreplay._parts.views import NStep, View, reach_of


@named_scopes
@pytree_dataclass
@dataclass(frozen=True, repr=False)
class TrajectoryBuffer(Taking[TrajectoryState], Windowed):
    """Stores the `Step`s of `num_envs` environments, with each observation stored once.

    `init` takes one step of one environment. `sample` picks steps, and the view turns each into a
    `Transition` or a `Window`. Steps are removed only by being overwritten, so there is no `pop` or
    `evict`.

    Args:
        capacity: The maximum number of observations, rounded down to a multiple of `num_envs`. An
            episode of T steps takes T + 1.
        num_envs: The number of parallel environments.
        view: `NStep`, `Sequences` or `Hindsight`.
        sampler: How steps are chosen, among those that the view can show.
    """

    capacity: int = field(metadata=STATIC)
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    num_envs: int = field(default=1, metadata=STATIC)
    view: View = NStep()  # noqa: RUF009

    def __post_init__(self) -> None:
        check_common(self)
        checks.part("view", self.view, View, "jxr.NStep(3)")
        num_envs, reach = checks.whole_number("num_envs", self.num_envs), reach_of(self.view)
        window = reach.before + (reach.after or 0) + 2
        if self.capacity < num_envs * window:
            raise ValueError(
                f"capacity is {self.capacity}, but one window of this view takes {window} "
                f"observations, so num_envs={num_envs} needs at least {num_envs * window}."
            )
        vars(self).update(num_envs=num_envs, capacity=self.capacity - self.capacity % num_envs)

    def add(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> TrajectoryState:
        """Returns the state with steps added, of shape [num_envs, ...] or [time, num_envs, ...].

        With one environment, a step may have no leading axis. An open episode is marked truncated
        if `obs` differs from its last `next_obs` by more than rounding, or if the step is refused.

        Args:
            mask: Steps where it is false are skipped. `mask`, `priority` and `version` are scalars
                or have one value per step.
            priority: As in `Buffer.add`. It belongs to the window that starts at the step.
            version: The policy version. Defaults to the current one.
            key: Not used.
        """
        return offer(self, state, steps, key, mask=mask, priority=priority, version=version)[0]

    def offer(
        self,
        state: TrajectoryState,
        steps: Step,
        *,
        mask: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        version: ArrayLike | None = None,
        key: Array | None = None,
    ) -> tuple[TrajectoryState, Receipt]:
        """Like `add`, but returns `(state, receipt)`. The `Receipt` is [time * num_envs]."""
        return offer(self, state, steps, key, mask=mask, priority=priority, version=version)

    def end_episodes(
        self, state: TrajectoryState, mask: ArrayLike | None = None
    ) -> TrajectoryState:
        """Returns the state with open episodes truncated. `mask`, bool[num_envs], picks some."""
        core = checked(self, state)
        return core.change(state, changes.end_episodes(core, mask))

    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        """Returns `Stats` in steps, plus `cuts`: how many open episodes the buffer truncated."""
        return checked(self, state).stats(state)

    @property
    def _engine(self) -> TrajectoryCore:
        return TrajectoryCore(self.capacity, self.sampler, self.num_envs, self.view)
