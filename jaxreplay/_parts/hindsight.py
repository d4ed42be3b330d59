"""The view `Hindsight`, which relabels steps with goals that their episodes reached."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._base import checks, random
from jaxreplay._base.items import checked_items
from jaxreplay._base.records import Step, Transition
from jaxreplay._common.pytrees import STATIC, FieldNames, PyTree, pytree_dataclass
from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._parts.cursor import Cursor
from jaxreplay._parts.part import Traits
from jaxreplay._parts.reads import Reads, RowsRead
from jaxreplay._parts.view_base import View
from jaxreplay._parts.views import as_float


def _with_desired_goal(obs: PyTree, goal: PyTree) -> PyTree:
    if not isinstance(obs, dict) or "desired_goal" not in obs:
        raise ValueError(
            'Hindsight puts a goal in obs["desired_goal"], which these observations lack. '
            "Pass relabel_fn=, a function from (obs, goal) to the observation with that goal."
        )
    return {**obs, "desired_goal": goal}


@pytree_dataclass
@dataclass(frozen=True)
class Hindsight(View):
    """Samples one-step `Transition`s, some relabelled with a goal that their episode reached.

    This is hindsight experience replay (Andrychowicz et al. 2017). The functions take one step,
    with no batch axis. Only random samplers relabel: `get` and `contents` do not.

    Args:
        goal_fn: Maps an observation to the goal that it achieves.
        reward_fn: Maps `(step, goal)` to the reward. The step's observations hold the new goal.
        strategy: "future" picks uniformly from the `next_obs` of this step and the episode's later
            stored steps. "geometric" weights the one k steps later by `gamma ** k`. "episode" also
            includes earlier steps. "final" takes the episode's last observation, so a step can be
            sampled only once its episode has ended.
        share: The probability that a row is relabelled.
        relabel_fn: Maps `(obs, goal)` to the observation with that goal. By default it sets
            `obs["desired_goal"]`.
        terminated_fn: Maps `(step, goal)` to whether the step terminates. Pass it if reaching the
            goal ends an episode. By default a step keeps its own flag.
    """

    goal_fn: Callable[[PyTree], PyTree] = field(metadata=STATIC)
    reward_fn: Callable[[Step, PyTree], ArrayLike] = field(metadata=STATIC)
    _: KW_ONLY
    strategy: Literal["future", "final", "episode", "geometric"] = field(
        default="future", metadata=STATIC
    )
    share: float | Array = 0.8
    gamma: float | Array = 0.99
    relabel_fn: Callable[[PyTree, PyTree], PyTree] = field(
        default=_with_desired_goal, metadata=STATIC
    )
    terminated_fn: Callable[[Step, PyTree], ArrayLike] | None = field(default=None, metadata=STATIC)

    _traits = Traits(random=True)
    _field_names = Transition._fields

    def __post_init__(self) -> None:
        checks.choice("strategy", self.strategy, "future", "final", "episode", "geometric")
        for name in ("goal_fn", "reward_fn", "relabel_fn", "terminated_fn"):
            fn = getattr(self, name)
            is_omitted = name == "terminated_fn" and fn is None
            if not (callable(fn) or is_omitted):
                raise ValueError(f"{name} must be a function, but is {fn!r}.")
        vars(self).update(
            share=checks.hyperparameter("share", self.share, most=1),
            gamma=checks.hyperparameter("gamma", self.gamma, most=1),
        )

    @property
    def _window(self) -> WindowSpec:
        return WindowSpec(after=None if self.strategy == "final" else 0)

    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        reads = cursor.steps()
        if key is None:
            return reads._replace(notes=(cursor.valid, None))
        relabel_key, goal_key = jax.random.split(key)
        goal_step = self._choose_goal_step(cursor, goal_key)
        is_relabelled = cursor.valid & (jax.random.uniform(relabel_key) < self.share)
        goal_slot = cursor.obs_slots(goal_step + 1)  # The goal is that step's next observation.
        obs = reads.obs | {"goal_obs": goal_slot}
        return reads._replace(obs=obs, notes=(cursor.valid, is_relabelled))

    def _reads_for(self, reads: Reads, fields: FieldNames) -> Reads:
        if "goal_obs" not in reads.obs:
            return reads.only(fields)
        if "reward" in fields or ("discount" in fields and self.terminated_fn is not None):
            return reads  # The user's functions for those take the whole step.
        if "obs" in fields or "next_obs" in fields:
            return reads.only((*fields, "goal_obs"))
        return reads.only(fields)

    def _choose_goal_step(self, cursor: Cursor, key: Array) -> Array:
        """Returns the shift of the step that reached the new goal."""
        num_later = cursor.num_steps_after()
        if self.strategy == "final":
            return num_later
        if self.strategy == "geometric":
            return random.geometric(key, self.gamma, num_later + 1)
        num_earlier = cursor.num_steps_before() if self.strategy == "episode" else 0
        return random.integers(key, 1, num_earlier + num_later + 1)[0] - num_earlier

    def _build_row(self, rows: RowsRead) -> Transition:
        valid, is_relabelled = rows.notes
        step = rows.as_steps()
        step = step._replace(reward=jax.tree.map(as_float, step.reward))
        if "goal_obs" in rows.obs:
            goal = self.goal_fn(rows.obs["goal_obs"])
            relabelled = self._with_goal(step, goal)
            if "reward" in rows.fields:
                relabelled = self._with_outcome(relabelled, goal)
            step = jax.tree.map(
                lambda new, old: jnp.where(is_relabelled, new, old), relabelled, step
            )
        discount = jnp.where(valid & ~step.terminated, jnp.float32(self.gamma), 0)
        return Transition(step.obs, step.action, step.reward, discount, step.next_obs, step.extras)

    def _with_goal(self, step: Step, goal: PyTree) -> Step:
        """Returns the step with this goal in those of its observations that were read."""

        def relabel(obs: PyTree) -> PyTree:
            if obs is None:
                return None
            return _checked_result(self.relabel_fn(obs, goal), obs, "relabel_fn(obs, goal)")

        return step._replace(obs=relabel(step.obs), next_obs=relabel(step.next_obs))

    def _with_outcome(self, step: Step, goal: PyTree) -> Step:
        """Returns the step with the reward and the flag that it would have had for this goal."""
        terminated = step.terminated
        if self.terminated_fn is not None:
            terminated = self.terminated_fn(step, goal)
        return step._replace(
            reward=_checked_result(
                self.reward_fn(step, goal), step.reward, "reward_fn(step, goal)"
            ),
            terminated=_checked_result(terminated, step.terminated, "terminated_fn(step, goal)"),
        )


def _checked_result(result: PyTree, stored: PyTree, name: str) -> PyTree:
    """Returns what a user's function gave, if it can take the place of a stored value."""
    result, _ = checked_items(result, stored, name, batch_shapes=[()])
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, stored)
