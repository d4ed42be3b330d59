"""The views: each says which steps of a trajectory can be sampled, and what a batch holds."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._base import checks, random
from jaxreplay._base.items import checked_items
from jaxreplay._base.records import Step, Transition, Window
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._parts.cursor import Cursor, Reads
from jaxreplay._parts.part import Traits
from jaxreplay._parts.view_base import View


@pytree_dataclass
@dataclass(frozen=True)
class NStep(View):
    """Samples n-step `Transition`s, shortened to the m < n steps left at an episode's end.

    `reward` is the discounted sum of the m rewards, and `discount` is `gamma ** m`, or 0 if the
    episode terminated. `action` and `extras` are the first step's. A step can be sampled once its
    `n` steps are stored or its episode has ended, and for as long as its history is stored.

    Args:
        history: The number of stacked frames. If above 1, both observations are [batch, history,
            ...], oldest first.
        padding: What fills a history before its episode's start: "repeat" for the first
            observation, or "zeros".
        horizon: How many steps to sum, from 1 to `n`. It may be traced, and is then clipped to that
            range, so annealing it does not recompile. `n` still decides which steps can be sampled.

    >>> buffer = jxr.TrajectoryBuffer(10, view=jxr.NStep(3, gamma=0.5, history=2))
    >>> state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
    >>> state = buffer.add(state, jxr.Step(7, 0, 1.0, 8, False, False))
    >>> state = buffer.add(state, jxr.Step(8, 0, 1.0, 9, False, True))
    >>> first = jax.tree.map(lambda rows: rows[0].tolist(), buffer.contents(state).data)
    >>> first.obs, first.reward, first.discount, first.next_obs
    ([7, 7], 1.5, 0.25, [8, 9])
    """

    n: int = field(default=1, metadata=STATIC)
    gamma: float | Array = 0.99
    history: int = field(default=1, metadata=STATIC)
    _: KW_ONLY
    padding: Literal["repeat", "zeros"] = field(default="repeat", metadata=STATIC)
    horizon: int | Array | None = None

    def __post_init__(self) -> None:
        checks.choice("padding", self.padding, "repeat", "zeros")
        vars(self).update(
            n=checks.whole_number("n", self.n),
            gamma=checks.hyperparameter("gamma", self.gamma, most=1),
            history=checks.whole_number("history", self.history),
        )
        if self.horizon is not None:
            horizon = checks.whole_hyperparameter("horizon", self.horizon, 1, self.n)
            vars(self).update(horizon=horizon)

    @property
    def _window(self) -> WindowSpec:
        return WindowSpec(before=self.history - 1, after=self.n - 1)

    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        shift = iota(self.n)
        last = self._last_step(cursor, shift)

        # The newest frames of `obs` and `next_obs` are at the shifts 0 and `last + 1`.
        newest_frame = iota(2) * (last + 1)
        lag = iota(self.history) - (self.history - 1)
        frame = newest_frame[:, None] + lag[None]
        first_frame = -cursor.info().episode_step
        clipped_frame = jnp.maximum(frame, first_frame)
        is_read = True if self.padding == "repeat" else frame >= first_frame
        frame_slots = cursor.obs_slots(clipped_frame, is_read)
        obs, next_obs = frame_slots if self.history > 1 else frame_slots[:, 0]

        reads = cursor.steps(shift, shift <= last)
        return reads._replace(obs=(obs, next_obs), notes=(cursor.valid, last))

    def _last_step(self, cursor: Cursor, shift: Array) -> Array | int:
        """Returns the shift of the last step whose reward is summed."""
        last: Array | int = 0
        if self.n > 1:
            last = jnp.where(cursor.info(shift).ended, shift, self.n - 1).min()
        if self.horizon is not None:
            last = jnp.minimum(last, jnp.clip(self.horizon, 1, self.n).astype(jnp.int32) - 1)
        return last

    def _build_row(self, rows: Reads) -> Transition:
        steps = rows.step  # Those after `last` were read from `no_slot`, so they are zeros.
        obs, next_obs = rows.obs
        valid, last = rows.notes
        gamma_powers = jnp.cumprod(jnp.append(1, jnp.full(self.n, self.gamma, jnp.float32)))
        action = _first_step(steps.action)
        reward = jax.tree.map(
            lambda rewards: _weighted_sum(gamma_powers[:-1], rewards), steps.reward
        )
        bootstraps = valid & ~rows.info.terminated.any()
        discount = jnp.where(bootstraps, gather_clip(gamma_powers, last + 1), 0)
        return Transition(obs, action, reward, discount, next_obs, _first_step(steps.extras))


@pytree_dataclass
@dataclass(frozen=True)
class Sequences(View):
    """Samples `Window`s, whose fields are [batch, burn_in + length, ...].

    The burn-in comes before the sampled step, so an episode's first steps are trained on too. Steps
    outside the episode are padded with zeros.

    Args:
        period: Windows start at every period-th step of an episode. Set `length` and `period` to
            the time limit to sample whole episodes.
        across_episodes: Windows continue into the next episode, and `period` counts an
            environment's steps. Only a burn-in before its very first step is padded.

    >>> buffer = jxr.TrajectoryBuffer(10, view=jxr.Sequences(2, burn_in=1))
    >>> state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
    >>> state = buffer.add(state, jxr.Step(7, 0, 1.0, 8, False, False))
    >>> state = buffer.add(state, jxr.Step(8, 0, 1.0, 9, True, False))
    >>> windows = buffer.contents(state).trim().data
    >>> windows.obs.tolist(), windows.mask.tolist()
    ([[0, 7, 8], [7, 8, 0]], [[False, True, True], [True, True, False]])
    """

    length: int = field(metadata=STATIC)
    period: int = field(default=1, metadata=STATIC)
    burn_in: int = field(default=0, metadata=STATIC)
    across_episodes: bool = field(default=False, metadata=STATIC)

    _traits = Traits(windowed=True)

    def __post_init__(self) -> None:
        checks.choice("across_episodes", self.across_episodes, False, True)
        vars(self).update(
            length=checks.whole_number("length", self.length),
            period=checks.whole_number("period", self.period, most=checks.MAX_CAPACITY // 4),
            burn_in=checks.whole_number("burn_in", self.burn_in, least=0),
        )

    @property
    def _window(self) -> WindowSpec:
        return WindowSpec(self.burn_in, self.length - 1, self.period, bool(self.across_episodes))

    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        shift = iota(self.burn_in + self.length) - self.burn_in
        is_real = cursor.valid & (shift >= -cursor.info().episode_step)
        if not self.across_episodes:
            ended = cursor.info(shift, shift >= 0).ended
            episode_end = jnp.where(ended, shift, self.length).min()
            is_real &= shift <= episode_end
        reads = cursor.steps(shift, is_real)
        is_burn_in = is_real & (shift < 0)
        return reads._replace(notes=(is_real, is_burn_in))

    def _build_row(self, rows: Reads) -> Window:
        is_real, is_burn_in = rows.notes
        return Window(*rows.as_steps(), mask=is_real, burn_in=is_burn_in, first=rows.info.first)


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
        return reads._replace(obs=(*reads.obs, goal_slot), notes=(cursor.valid, is_relabelled))

    def _choose_goal_step(self, cursor: Cursor, key: Array) -> Array:
        """Returns the shift of the step that reached the new goal."""
        num_later = cursor.num_steps_after()
        if self.strategy == "final":
            return num_later
        if self.strategy == "geometric":
            return random.geometric(key, self.gamma, num_later + 1)
        num_earlier = cursor.num_steps_before() if self.strategy == "episode" else 0
        return random.integers(key, 1, num_earlier + num_later + 1)[0] - num_earlier

    def _build_row(self, rows: Reads) -> Transition:
        valid, is_relabelled = rows.notes
        step = rows.as_steps()
        step = step._replace(reward=jax.tree.map(_as_float, step.reward))
        if is_relabelled is not None:
            _, _, goal_obs = rows.obs
            relabelled = self._relabel(step, self.goal_fn(goal_obs))
            step = jax.tree.map(
                lambda new, old: jnp.where(is_relabelled, new, old), relabelled, step
            )
        discount = jnp.where(valid & ~step.terminated, jnp.float32(self.gamma), 0)
        return Transition(step.obs, step.action, step.reward, discount, step.next_obs, step.extras)

    def _relabel(self, step: Step, goal: PyTree) -> Step:
        """Returns the step as it would have been with this goal."""

        def with_goal(obs: PyTree) -> PyTree:
            return _checked_result(self.relabel_fn(obs, goal), step.obs, "relabel_fn(obs, goal)")

        step = step._replace(obs=with_goal(step.obs), next_obs=with_goal(step.next_obs))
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


def _first_step(steps: PyTree) -> PyTree:
    return jax.tree.map(lambda field: field[0], steps)


def _as_float(reward: Array) -> Array:
    return reward.astype(jnp.promote_types(reward.dtype, jnp.float32))


def _weighted_sum(weights: Array, rewards: Array) -> Array:
    # This is no matrix product, since accelerators round those to fewer bits.
    return (jnp.expand_dims(weights, range(1, rewards.ndim)) * _as_float(rewards)).sum(axis=0)
