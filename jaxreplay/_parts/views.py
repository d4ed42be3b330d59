"""Views define which steps of a trajectory can be sampled, and what a batch holds."""

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import iota, peek
from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks, random
from jaxreplay._base.records import Step, Transition, Window
from jaxreplay._common.pytrees import STATIC, PyTree, pytree_dataclass
from jaxreplay._index.env_rings import Reach
from jaxreplay._index.step_rings import StepRings
from jaxreplay._index.tree import Draw
from jaxreplay._parts.cursor import Cursor, Reads
from jaxreplay._parts.part import Part, Traits


@dataclass(frozen=True)
class View(Part, abc.ABC):
    """Builds a row in two phases: it plans which slots to read, and then shapes what was read."""

    @property
    @abc.abstractmethod
    def _reach(self) -> Reach: ...

    @abc.abstractmethod
    def _plan(self, at: Cursor, key: Array | None) -> Reads:
        """The slots to read."""

    @abc.abstractmethod
    def _show(self, rows: Reads) -> PyTree:
        """The data, from what was read."""


def reach_of(view: View) -> Reach:
    return view._reach


def check_fits(view: View, own: View) -> None:
    """Raises unless `view` can show every step that can be sampled under `own`."""
    checks.part("view", view, View, "jxr.NStep(3)")
    new, old = view._reach, own._reach
    if (new.period, new.across) != (old.period, old.across):
        problem = "differs in period or across_episodes from"
    elif new.before > old.before:
        problem = "needs more earlier steps than"
    elif old.after is not None and (new.after is None or new.after > old.after):
        problem = "needs more later steps than"
    else:
        return
    raise ValueError(f"view={view} {problem} the buffer's own, {own}.")


def plan(view: View, rings: StepRings, draw: Draw, key: Array | None) -> Reads:
    """The slots to read for a draw, given the key that made it."""
    keys = None
    if key is not None and view._traits.random:
        # Folded far from the numbers that the sampler took from this key.
        keys = jax.random.split(jax.random.fold_in(key, 2**31), len(draw.valid))
    row = jax.vmap(lambda slot, valid, key: view._plan(Cursor(rings, slot, valid), key))
    return row(draw.indices, draw.valid, keys)


def show(view: View, rows: Reads) -> PyTree:
    """A field that is shown as it was read is not copied, which matters for items on the host."""
    given, shown = jax.tree.leaves(rows), _show(view, rows)
    return jax.tree.map(
        lambda field: given[field.number] if isinstance(field, _AsRead) else field,
        shown,
        is_leaf=lambda field: isinstance(field, _AsRead),
    )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _AsRead:
    number: int


@compiled()
def _show(view: View, rows: Reads) -> PyTree:
    given = {id(field): _AsRead(number) for number, field in enumerate(jax.tree.leaves(rows))}
    return jax.tree.map(lambda field: given.get(id(field), field), jax.vmap(view._show)(rows))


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
    def _reach(self) -> Reach:
        return Reach(before=self.history - 1, after=self.n - 1)

    def _plan(self, at: Cursor, key: Array | None) -> Reads:
        offset = iota(self.n)
        last = jnp.where(at.info(offset).ended, offset, self.n - 1).min() if self.n > 1 else 0
        if self.horizon is not None:
            last = jnp.minimum(last, jnp.clip(self.horizon, 1, self.n).astype(jnp.int32) - 1)
        ends, back = iota(2) * (last + 1), iota(self.history) - (self.history - 1)
        frames, start = ends[:, None] + back[None], -at.info().clock
        both = at.obs(jnp.maximum(frames, start), self.padding == "repeat" or frames >= start)
        obs, next_obs = both if self.history > 1 else both[:, 0]
        reads = at.steps(offset, offset <= last)
        return reads._replace(obs=(obs, next_obs), notes=(at.valid, last))

    def _show(self, rows: Reads) -> Transition:
        steps, (obs, next_obs), info, (valid, last) = rows
        weights = jnp.cumprod(jnp.append(1, jnp.full(self.n, self.gamma, jnp.float32)))
        return Transition(
            obs=obs,
            action=_pick(steps.action, 0),
            reward=jax.tree.map(lambda rewards: _weighted_sum(weights[:-1], rewards), steps.reward),
            discount=jnp.where(valid & ~info.terminated.any(), peek(weights, last + 1), 0),
            next_obs=next_obs,
            extras=_pick(steps.extras, 0),
        )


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
    def _reach(self) -> Reach:
        return Reach(self.burn_in, self.length - 1, self.period, bool(self.across_episodes))

    def _plan(self, at: Cursor, key: Array | None) -> Reads:
        offset = iota(self.burn_in + self.length) - self.burn_in
        real = at.valid & (offset >= -at.info().clock)
        if not self.across_episodes:
            ended = at.info(offset, offset >= 0).ended
            real &= offset <= jnp.where(ended, offset, self.length).min()
        return at.steps(offset, real)._replace(notes=(real, real & (offset < 0)))

    def _show(self, rows: Reads) -> Window:
        mask, burn_in = rows.notes
        return Window(*rows.steps(), mask=mask, burn_in=burn_in, first=rows.info.first)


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
            if not callable(fn) and (fn is not None or name != "terminated_fn"):
                raise ValueError(f"{name} must be a function, but is {fn!r}.")
        vars(self).update(
            share=checks.hyperparameter("share", self.share, most=1),
            gamma=checks.hyperparameter("gamma", self.gamma, most=1),
        )

    @property
    def _reach(self) -> Reach:
        return Reach(after=None if self.strategy == "final" else 0)

    def _plan(self, at: Cursor, key: Array | None) -> Reads:
        reads = at.steps()
        if key is None:
            return reads._replace(notes=(at.valid, None))
        coin, die = jax.random.split(key)
        later = at.steps_left()
        if self.strategy == "geometric":
            later = random.geometric(die, self.gamma, later + 1)
        elif self.strategy != "final":
            earlier = at.steps_before() if self.strategy == "episode" else 0
            later = random.integers(die, 1, earlier + later + 1)[0] - earlier
        chosen = at.valid & (jax.random.uniform(coin) < self.share)
        return reads._replace(obs=(*reads.obs, at.obs(later + 1)), notes=(at.valid, chosen))

    def _show(self, rows: Reads) -> Transition:
        step, (valid, chosen) = rows.steps(), rows.notes
        step = step._replace(reward=jax.tree.map(_as_float, step.reward))
        if chosen is not None:
            relabelled = self._relabel(step, self.goal_fn(rows.obs[2]))
            step = jax.tree.map(lambda new, old: jnp.where(chosen, new, old), relabelled, step)
        discount = jnp.where(valid & ~step.terminated, jnp.float32(self.gamma), 0)
        return Transition(step.obs, step.action, step.reward, discount, step.next_obs, step.extras)

    def _relabel(self, step: Step, goal: PyTree) -> Step:
        obs, next_obs = (
            _like(step.obs, self.relabel_fn(each, goal), "relabel_fn(obs, goal)")
            for each in (step.obs, step.next_obs)
        )
        step = step._replace(obs=obs, next_obs=next_obs)
        ends = step.terminated if self.terminated_fn is None else self.terminated_fn(step, goal)
        return step._replace(
            reward=_like(step.reward, self.reward_fn(step, goal), "reward_fn(step, goal)"),
            terminated=_like(step.terminated, ends, "terminated_fn(step, goal)"),
        )


def _like(stored: PyTree, result: PyTree, name: str) -> PyTree:
    """Checks what a user's function returns in place of a stored value."""
    result, _ = checks.item_rows(result, stored, name, leads=[()])
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, stored)


def _pick(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda field: field[index], tree)


def _as_float(reward: Array) -> Array:
    return reward.astype(jnp.promote_types(reward.dtype, jnp.float32))


def _weighted_sum(weights: Array, rewards: Array) -> Array:
    # Not a matrix product, which accelerators round to fewer bits.
    return (jnp.expand_dims(weights, range(1, rewards.ndim)) * _as_float(rewards)).sum(axis=0)
