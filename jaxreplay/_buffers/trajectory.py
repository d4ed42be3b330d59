"""`TrajectoryBuffer`: steps in the order in which they happened, drawn through a view."""

from dataclasses import KW_ONLY, dataclass

from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.jit import named_scopes
from jaxreplay._base import checks
from jaxreplay._base.batch import Receipt
from jaxreplay._base.pytrees import description
from jaxreplay._base.records import Step
from jaxreplay._base.stats import TrajectoryStats
from jaxreplay._buffers import changes
from jaxreplay._buffers.changes import Changeable, checked
from jaxreplay._buffers.replay import Replay, check_common, offer
from jaxreplay._buffers.state import TrajectoryState
from jaxreplay._buffers.trajectory_core import TrajectoryCore
from jaxreplay._parts.samplers import Sampler, Uniform
from jaxreplay._parts.views import NStep, View, reach_of


@named_scopes
@description("capacity", "num_envs")
@dataclass(frozen=True, repr=False)
class TrajectoryBuffer(Replay[TrajectoryState], Changeable):
    """Stores the `Step`s of `num_envs` environments, and each observation once.

    An item is a step, and a draw gives the view's window around it. Nothing but newer steps of the
    same environment removes a step, so there is no `pop` or `evict`. The example for `init` is one
    step of one environment.

    Args:
        capacity: The most observations that it holds. An episode of T steps takes T + 1. Each
            environment gets an equal part, so it is rounded down to a multiple of `num_envs`.
        num_envs: How many environments add side by side.
        view: Which steps can be drawn, and what a draw returns.
        sampler: Who is drawn among those.
    """

    capacity: int
    _: KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (parts are frozen)
    num_envs: int = 1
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
        """Adds steps whose fields lead with [num_envs], or with [time, num_envs].

        With one environment, a step may also have no leading axis. An open episode is cut as
        truncated if `obs` is not its last `next_obs`, or if the step is refused.

        Args:
            mask: Where it is false, an environment skips this step. Like the next two, a scalar
                or a value for each step.
            priority: As for `Buffer.add`. It belongs to the window that starts at the step.
            version: Defaults to the current one.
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
        """`add`, with a receipt. It has one axis, on which time t starts at row t * num_envs."""
        return offer(self, state, steps, key, mask=mask, priority=priority, version=version)

    def end_episodes(
        self, state: TrajectoryState, mask: ArrayLike | None = None
    ) -> TrajectoryState:
        """Cuts open episodes as truncated: in all environments, or where `mask` is true."""
        core = checked(self, state)
        return core.change(state, changes.end_episodes(core, mask))

    def stats(self, state: TrajectoryState) -> TrajectoryStats:
        """Counts of what became of every step, and `cuts`: how many open episodes were cut."""
        return checked(self, state).stats(state)

    @property
    def _engine(self) -> TrajectoryCore:
        return TrajectoryCore(self.capacity, self.sampler, self.num_envs, self.view)
