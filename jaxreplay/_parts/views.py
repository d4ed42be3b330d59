"""The views: each says which steps of a trajectory can be sampled, and what a batch holds.

These show steps as they were stored. `hindsight.py` has one that changes them.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import gather_clip, iota
from jaxreplay._base import checks
from jaxreplay._base.records import Chunk, Transition, Window
from jaxreplay._common.pytrees import STATIC, FieldNames, PyTree, pytree_dataclass
from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._parts.cursor import Cursor
from jaxreplay._parts.history import History, checked_history, field_lengths, frames_of, longest
from jaxreplay._parts.part import Traits
from jaxreplay._parts.reads import Reads, RowsRead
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
            ...], oldest first. A dict, such as `{"pixels": 3}`, stacks only the keys that it names.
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
    history: History = field(default=1, metadata=STATIC)
    _: KW_ONLY
    padding: Literal["repeat", "zeros"] = field(default="repeat", metadata=STATIC)
    horizon: int | Array | None = None

    _field_names = Transition._fields

    def __post_init__(self) -> None:
        checks.choice("padding", self.padding, "repeat", "zeros")
        vars(self).update(
            n=checks.whole_number("n", self.n),
            gamma=checks.hyperparameter("gamma", self.gamma, most=1),
            history=checked_history(self.history),
        )
        if self.horizon is not None:
            horizon = checks.whole_hyperparameter("horizon", self.horizon, 1, self.n)
            vars(self).update(horizon=horizon)

    @property
    def _window(self) -> WindowSpec:
        return WindowSpec(before=longest(self.history) - 1, after=self.n - 1)

    def _check_obs(self, obs_spec: PyTree) -> None:
        field_lengths(self.history, obs_spec)

    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        shift = iota(self.n)
        last = self._last_step(cursor)

        # The newest frames of `obs` and `next_obs` are at the shifts 0 and `last + 1`.
        newest_frame = iota(2) * (last + 1)
        num_earlier_frames = self._window.before
        lag = iota(num_earlier_frames + 1) - num_earlier_frames
        frame = newest_frame[:, None] + lag[None]
        first_frame = -cursor.own_info().episode_step
        clipped_frame = jnp.maximum(frame, first_frame)
        is_read = True if self.padding == "repeat" else frame >= first_frame
        obs_slots, next_obs_slots = cursor.obs_slots(clipped_frame, is_read)
        obs = {
            "obs": frames_of(self.history, obs_slots),
            "next_obs": frames_of(self.history, next_obs_slots),
        }

        reads = cursor.steps(shift, shift <= last)
        return reads._replace(obs=obs, notes=(cursor.valid, last))

    def _stored_fields(self, cursor: Cursor) -> dict[str, Array]:
        def has_history(newest_frame: Array | int) -> Array:
            if self._window.before == 0:
                return cursor.valid
            oldest_frame = newest_frame - self._window.before
            return cursor.is_in_episode(jnp.clip(oldest_frame, -cursor.own_info().episode_step, 0))

        last = self._last_step(cursor)
        is_complete = cursor.is_in_episode(last)
        return {
            "obs": has_history(0),
            "reward": is_complete,
            "discount": is_complete,
            "next_obs": is_complete & has_history(last + 1),
        }

    def _last_step(self, cursor: Cursor) -> Array | int:
        """Returns the shift of the last step whose reward is summed."""
        shift = iota(self.n)
        last: Array | int = 0
        if self.n > 1:
            last = jnp.where(cursor.info(shift).ended, shift, self.n - 1).min()
        if self.horizon is not None:
            last = jnp.minimum(last, jnp.clip(self.horizon, 1, self.n).astype(jnp.int32) - 1)
        return last

    def _build_row(self, rows: RowsRead) -> Transition:
        steps = rows.as_steps()
        reward, discount = self._reward_and_discount(rows)
        action = _first_step(steps.action)
        extras = _first_step(steps.extras)
        return Transition(steps.obs, action, reward, discount, steps.next_obs, extras)

    def _reward_and_discount(self, rows: RowsRead) -> tuple[PyTree, Array]:
        steps = rows.as_steps()  # Those after `last` were read from `no_slot`, so they are zeros.
        valid, last = rows.notes
        gamma_powers = jnp.cumprod(jnp.append(1, jnp.full(self.n, self.gamma, jnp.float32)))
        reward = jax.tree.map(
            lambda rewards: _weighted_sum(gamma_powers[:-1], rewards), steps.reward
        )
        bootstraps = valid & ~steps.terminated.any()
        return reward, jnp.where(bootstraps, gather_clip(gamma_powers, last + 1), 0)


@pytree_dataclass
@dataclass(frozen=True)
class Chunks(View):
    """Samples `Chunk`s: an observation, and the `horizon` actions from its step on.

    This is action chunking, as in ACT (Zhao et al. 2023) and diffusion policies. A step can be
    sampled when it could under `NStep(horizon, history=history)`. Only the observations that are
    returned are read.

    Args:
        history: The number of stacked frames, or a dict of them by key, as in `NStep`.
        gamma: With it, a chunk also has the `reward`, `discount` and `next_obs` of
            `NStep(horizon, gamma)`, for Q-chunking (Li et al. 2025).

    >>> buffer = jxr.TrajectoryBuffer(10, view=jxr.Chunks(3))
    >>> state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
    >>> state = buffer.add(state, jxr.Step(7, 1, 0.0, 8, False, False))
    >>> state = buffer.add(state, jxr.Step(8, 2, 0.0, 9, False, True))
    >>> first = jax.tree.map(lambda rows: rows[0].tolist(), buffer.contents(state).data)
    >>> first.obs, first.action, first.mask
    (7, [1, 2, 2], [True, True, False])
    """

    horizon: int = field(metadata=STATIC)
    history: History = field(default=1, metadata=STATIC)
    gamma: float | Array | None = None

    _field_names = Chunk._fields

    def __post_init__(self) -> None:
        vars(self).update(
            horizon=checks.whole_number("horizon", self.horizon),
            history=checked_history(self.history),
        )
        if self.gamma is not None:
            vars(self).update(gamma=checks.hyperparameter("gamma", self.gamma, most=1))

    @property
    def _n_step(self) -> NStep:
        """The view of the same steps as one transition, whose `gamma` is not set."""
        return NStep(self.horizon, history=self.history)

    @property
    def _window(self) -> WindowSpec:
        return WindowSpec(before=longest(self.history) - 1, after=self.horizon - 1)

    def _check_obs(self, obs_spec: PyTree) -> None:
        self._n_step._check_obs(obs_spec)

    def _plan_row(self, cursor: Cursor, key: Array | None) -> Reads:
        reads = self._n_step._plan_row(cursor, key)
        _, last = reads.notes
        shift = iota(self.horizon)
        steps: dict[FieldNames, Array] = {
            ("action",): cursor.step_slots(jnp.minimum(shift, last)),
            ("reward",): cursor.step_slots(shift, shift <= last),
            ("extras",): cursor.own_slot,
        }
        reads = reads._replace(steps=steps)
        return reads.only(["obs", "action", "extras"]) if self.gamma is None else reads

    def _stored_fields(self, cursor: Cursor) -> dict[str, Array]:
        stored = self._n_step._stored_fields(cursor)
        has_all_steps = stored["reward"]  # The actions need the same steps as their return.
        chunk_fields = {"obs": stored["obs"], "action": has_all_steps, "mask": has_all_steps}
        return chunk_fields if self.gamma is None else stored | chunk_fields

    def _build_row(self, rows: RowsRead) -> Chunk:
        steps = rows.as_steps()
        valid, last = rows.notes
        mask = valid & (iota(self.horizon) <= last)
        chunk = Chunk(steps.obs, steps.action, mask, steps.extras)
        if self.gamma is None:
            return chunk
        reward, discount = NStep(self.horizon, self.gamma)._reward_and_discount(rows)
        return chunk._replace(reward=reward, discount=discount, next_obs=steps.next_obs)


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
    _field_names = Window._fields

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
        shift, is_real = self._steps_in_window(cursor)
        reads = cursor.steps(shift, is_real)
        is_burn_in = is_real & (shift < 0)
        return reads._replace(notes=(is_real, is_burn_in))

    def _stored_fields(self, cursor: Cursor) -> dict[str, Array]:
        shift, is_real = self._steps_in_window(cursor)
        is_stored = cursor.is_stored(shift) if self.across_episodes else cursor.is_in_episode(shift)
        return dict.fromkeys(Window._fields, (is_stored | ~is_real).all())

    def _steps_in_window(self, cursor: Cursor) -> tuple[Array, Array]:
        """Returns the shifts of a window's steps, and which of those are real and not padding."""
        shift = iota(self.burn_in + self.length) - self.burn_in
        is_real = cursor.valid & (shift >= -cursor.own_info().episode_step)
        if not self.across_episodes:
            ended = cursor.info(shift, shift >= 0).ended
            episode_end = jnp.where(ended, shift, self.length).min()
            is_real &= shift <= episode_end
        return shift, is_real

    def _build_row(self, rows: RowsRead) -> Window:
        is_real, is_burn_in = rows.notes
        return Window(*rows.as_steps(), mask=is_real, burn_in=is_burn_in, first=rows.info.first)


def _first_step(steps: PyTree) -> PyTree:
    return jax.tree.map(lambda field: field[0], steps)


def as_float(reward: Array) -> Array:
    """Returns a reward as a float of at least 32 bits."""
    return reward.astype(jnp.promote_types(reward.dtype, jnp.float32))


def _weighted_sum(weights: Array, rewards: Array) -> Array:
    # This is no matrix product, since accelerators round those to fewer bits.
    return (jnp.expand_dims(weights, range(1, rewards.ndim)) * as_float(rewards)).sum(axis=0)
