"""A record for training language models."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._base.checks import Shape
from jaxreplay._rollouts import alignment
from jaxreplay._rollouts.padding import known_dtypes, pad_named
from jaxreplay._rollouts.per_token import (
    extra_dtype,
    map_extras,
    require_ragged_shape,
    require_shape,
)

# A field is a NumPy array on the host, and a JAX array in a batch or under `jit`.
HostOrDeviceArray = np.ndarray | Array


class Rollout(NamedTuple):
    """A prompt and the tokens generated for it, padded on the right; or a batch of those.

    Attributes:
        prompt_ids: int32[..., max_prompt_length].
        generated_ids: int32[..., max_generated_length].
        log_probs: float32[..., max_generated_length], one per generated token.
        prompt_length: int32[...].
        generated_length: int32[...].
        reward: float32[...].
        generation_step: int32[...], the policy version. `add` takes it as the item's `version`.
        loss_mask: bool[..., max_generated_length], false on the tokens that a tool or the
            environment wrote. None means that the policy wrote them all.
        extras: A dict of arrays [..., max_generated_length], such as reference log-probabilities,
            or None.

    >>> batch = jxr.Rollout.from_lists(
    ...     [[5, 6], [7]], [[8], [9, 2]], [[-0.1], [-0.2, -0.3]], reward=[1, 0], generation_step=4,
    ...     max_prompt_length=2, max_generated_length=3)
    >>> batch.generated_mask.tolist()
    [[True, False, False], [True, True, False]]
    """

    prompt_ids: HostOrDeviceArray
    generated_ids: HostOrDeviceArray
    log_probs: HostOrDeviceArray
    prompt_length: HostOrDeviceArray
    generated_length: HostOrDeviceArray
    reward: HostOrDeviceArray
    generation_step: HostOrDeviceArray
    loss_mask: HostOrDeviceArray | None = None
    extras: dict[str, HostOrDeviceArray] | None = None

    @property
    def prompt_mask(self) -> Array:
        """Which prompt tokens are real, as bool[..., max_prompt_length]."""
        return _mask(self.prompt_ids, self.prompt_length)

    @property
    def generated_mask(self) -> Array:
        """Which generated tokens are real, as bool[..., max_generated_length]."""
        return _mask(self.generated_ids, self.generated_length)

    @classmethod
    def example(
        cls,
        max_prompt_length: int,
        max_generated_length: int,
        *,
        loss_mask: bool = False,
        extras: Mapping[str, DTypeLike] | None = None,
    ) -> "Rollout":
        """Returns one empty rollout, for a buffer's `init`.

        Args:
            loss_mask: Whether the rollouts have one.
            extras: The dtype of each of their extras, as in `{"ref_log_probs": np.float32}`.
        """
        checks.choice("loss_mask", loss_mask, False, True)
        batch = cls.from_lists(
            prompt_ids=[[]],
            generated_ids=[[]],
            log_probs=[[]],
            reward=0,
            generation_step=0,
            max_prompt_length=max_prompt_length,
            max_generated_length=max_generated_length,
            loss_mask=[[]] if loss_mask else None,
            extras=map_extras(_one_empty_sequence, extras),
        )
        return jax.tree.map(lambda field: field[0], batch)

    @classmethod
    def from_lists(
        cls,
        prompt_ids: Sequence[ArrayLike],
        generated_ids: Sequence[ArrayLike],
        log_probs: Sequence[ArrayLike],
        reward: ArrayLike,
        generation_step: ArrayLike,
        *,
        max_prompt_length: int,
        max_generated_length: int,
        pad_id: int = 0,
        truncate: bool = False,
        loss_mask: Sequence[ArrayLike] | None = None,
        extras: Mapping[str, Sequence[ArrayLike]] | None = None,
    ) -> "Rollout":
        """Returns a batch of NumPy arrays, [n, ...], from lists with one sequence per rollout.

        `reward` and `generation_step` may be scalars. `loss_mask` and each of the `extras` are
        lists like `log_probs`. A sequence that is too long raises. With `truncate`, a prompt loses
        its start and a generation its end, so that the two stay adjacent.
        """
        count = len(prompt_ids)
        if not count == len(generated_ids) == len(log_probs):
            raise ValueError(
                f"There are {count} prompts, {len(generated_ids)} generations and {len(log_probs)} "
                "lists of log_probs, but each rollout has one of each."
            )
        prompts = _limit_length(
            "prompt_ids", prompt_ids, max_prompt_length, truncate, keep_end=True
        )
        generations = _limit_length("generated_ids", generated_ids, max_generated_length, truncate)

        def pad_ids(name: str, sequences: list[np.ndarray], length: int) -> np.ndarray:
            return pad_named(name, sequences, lengths=length, value=pad_id, dtype=np.int32)

        def pad_per_token(
            name: str, sequences: Sequence[ArrayLike], dtype: DTypeLike | None = None
        ) -> np.ndarray:
            require_ragged_shape(name, sequences, generated_ids)
            limited = _limit_length(name, sequences, max_generated_length, truncate)
            dtype = dtype or extra_dtype(name, *known_dtypes(sequences, limited))
            return pad_named(name, limited, lengths=max_generated_length, dtype=dtype)

        per_rollout = functools.partial(_per_rollout, batch_shape=(count,), xp=np)
        return cls(
            prompt_ids=pad_ids("prompt_ids", prompts, max_prompt_length),
            generated_ids=pad_ids("generated_ids", generations, max_generated_length),
            log_probs=pad_per_token("log_probs", log_probs, np.float32),
            prompt_length=np.array([len(prompt) for prompt in prompts], np.int32),
            generated_length=np.array([len(generation) for generation in generations], np.int32),
            reward=per_rollout("reward", reward, np.float32),
            generation_step=per_rollout("generation_step", generation_step, np.int32),
            loss_mask=None if loss_mask is None else pad_per_token("loss_mask", loss_mask, bool),
            extras=map_extras(pad_per_token, extras),
        )

    @classmethod
    def from_padded(
        cls,
        prompt_ids: ArrayLike,
        prompt_mask: ArrayLike,
        generated_ids: ArrayLike,
        generated_mask: ArrayLike,
        log_probs: ArrayLike,
        reward: ArrayLike,
        generation_step: ArrayLike,
        *,
        loss_mask: ArrayLike | None = None,
        extras: Mapping[str, ArrayLike] | None = None,
    ) -> "Rollout":
        """Returns rollouts from arrays with any leading axes, which may be padded on either side.

        `prompt_mask` and `generated_mask` are attention masks: false or 0 on padding, wherever it
        lies, and true on a tool's tokens. The real tokens move to the left with their `log_probs`,
        `loss_mask` and `extras`, and zeros follow them. `reward` and `generation_step` may be
        scalars. The result holds JAX arrays if any argument is one, and otherwise NumPy's.

        If the gaps within a generation hold several ids, they are taken for text. That raises,
        unless `loss_mask` leaves some of its tokens out. Under `jit` or `vmap`, that rollout gets a
        `generated_length` of -1, which `pack` refuses.

        >>> rollout = jxr.Rollout.from_padded(
        ...     [0, 5, 6], [0, 1, 1], [8, 0], [1, 0], [-0.1, 0], reward=1, generation_step=4)
        >>> rollout.prompt_ids.tolist(), int(rollout.prompt_length)
        ([5, 6, 0], 2)
        """
        sequences = prompt_ids, prompt_mask, generated_ids, generated_mask, log_probs
        xp = alignment.array_module(*sequences, reward, generation_step, loss_mask, extras)

        def convert(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Any:
            array = checks.as_array(value, name)
            dtype = np.dtype(dtype or extra_dtype(name, array.dtype))
            return xp.asarray(checks.typed(array, dtype, name), dtype)

        prompts = convert("prompt_ids", prompt_ids, np.int32)
        generations = convert("generated_ids", generated_ids, np.int32)
        batch_shape = alignment.shared_batch_shape(prompts, generations)

        def per_token(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Any:
            array = convert(name, value, dtype)
            require_shape(name, array, "generated_ids", generations)
            return array

        is_prompt = convert("prompt_mask", prompt_mask, bool)
        require_shape("prompt_mask", is_prompt, "prompt_ids", prompts)
        is_generated = per_token("generated_mask", generated_mask, bool)
        is_in_loss = None if loss_mask is None else per_token("loss_mask", loss_mask, bool)

        align_prompt = alignment.left_aligner(is_prompt, xp)
        align = alignment.left_aligner(is_generated, xp)
        per_rollout = functools.partial(_per_rollout, batch_shape=batch_shape, xp=xp)
        return cls(
            prompt_ids=align_prompt(prompts),
            generated_ids=align(generations),
            log_probs=align(per_token("log_probs", log_probs, np.float32)),
            prompt_length=is_prompt.sum(axis=-1, dtype=np.int32),
            generated_length=alignment.checked_generated_length(
                generations, is_generated, is_in_loss, xp
            ),
            reward=per_rollout("reward", reward, np.float32),
            generation_step=per_rollout("generation_step", generation_step, np.int32),
            loss_mask=None if is_in_loss is None else align(is_in_loss),
            extras=map_extras(lambda name, value: align(per_token(name, value)), extras),
        )


def _per_rollout(
    name: str, value: ArrayLike, dtype: type, *, batch_shape: Shape, xp: ModuleType
) -> HostOrDeviceArray:
    """Returns one checked value for each rollout, given those or a scalar."""
    checked = checks.per_row(value, dtype, name, batch_shape)
    return xp.array(xp.broadcast_to(checked, batch_shape), dtype)


def _one_empty_sequence(name: str, dtype: DTypeLike) -> list[np.ndarray]:
    try:
        return [np.zeros(0, dtype)]
    except TypeError:
        raise ValueError(f"{name} must be a dtype, but is {dtype!r:.60}.") from None


def _limit_length(
    name: str,
    sequences: Sequence[ArrayLike],
    max_length: int,
    truncate: bool,
    keep_end: bool = False,
) -> list[np.ndarray]:
    """Returns the sequences as arrays. A long one is cut if `truncate`, or else raises."""
    max_length = checks.whole_number(f"The maximum length of {name}", max_length)
    result = []
    for i, given in enumerate(sequences):
        sequence = np.asarray(checks.as_array(given, f"{name}[{i}]"))
        if sequence.ndim != 1:
            raise ValueError(f"{name}[{i}] has shape {sequence.shape}, but must be one sequence.")
        if len(sequence) > max_length and not truncate:
            raise ValueError(
                f"{name}[{i}] has {len(sequence)} tokens, but the maximum is {max_length}. "
                "Raise it, or pass truncate=True."
            )
        result.append(sequence[-max_length:] if keep_end else sequence[:max_length])
    return result


def _mask(ids: HostOrDeviceArray, length: HostOrDeviceArray) -> Array:
    """Returns a mask of the shape of `ids`, true on the first `length` of the last axis."""
    position = jnp.broadcast_to(jnp.arange(ids.shape[-1]), ids.shape)
    return position < jnp.asarray(length)[..., None]
