"""A record for training language models."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._rollouts.padding import pad_named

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

    @property
    def prompt_mask(self) -> Array:
        """Which prompt tokens are real, as bool[..., max_prompt_length]."""
        return _mask(self.prompt_ids, self.prompt_length)

    @property
    def generated_mask(self) -> Array:
        """Which generated tokens are real, as bool[..., max_generated_length]."""
        return _mask(self.generated_ids, self.generated_length)

    @classmethod
    def example(cls, max_prompt_length: int, max_generated_length: int) -> "Rollout":
        """Returns one empty rollout, for a buffer's `init`."""
        batch = cls.from_lists(
            prompt_ids=[[]],
            generated_ids=[[]],
            log_probs=[[]],
            reward=0,
            generation_step=0,
            max_prompt_length=max_prompt_length,
            max_generated_length=max_generated_length,
        )
        return cls(*(field[0] for field in batch))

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
    ) -> "Rollout":
        """Returns a batch of NumPy arrays, [n, ...], from lists with one sequence per rollout.

        `reward` and `generation_step` may be scalars. A sequence that is too long raises. With
        `truncate`, a prompt loses its start and a generation its end, so that the two stay
        adjacent.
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
        _require_one_per_token(log_probs, generated_ids)
        log_probs = _limit_length("log_probs", log_probs, max_generated_length, truncate)

        def pad_ids(name: str, sequences: list[np.ndarray], length: int) -> np.ndarray:
            return pad_named(name, sequences, lengths=length, value=pad_id, dtype=np.int32)

        def per_rollout(name: str, value: ArrayLike, dtype: type) -> np.ndarray:
            checked = checks.per_row(value, dtype, name, (count,))
            return np.array(np.broadcast_to(checked, count), dtype)

        return cls(
            prompt_ids=pad_ids("prompt_ids", prompts, max_prompt_length),
            generated_ids=pad_ids("generated_ids", generations, max_generated_length),
            log_probs=pad_named(
                "log_probs", log_probs, lengths=max_generated_length, dtype=np.float32
            ),
            prompt_length=np.array([len(prompt) for prompt in prompts], np.int32),
            generated_length=np.array([len(generation) for generation in generations], np.int32),
            reward=per_rollout("reward", reward, np.float32),
            generation_step=per_rollout("generation_step", generation_step, np.int32),
        )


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


def _require_one_per_token(
    log_probs: Sequence[ArrayLike], generated_ids: Sequence[ArrayLike]
) -> None:
    for i, (values, ids) in enumerate(zip(log_probs, generated_ids, strict=True)):
        if np.shape(values) != np.shape(ids):
            raise ValueError(
                f"log_probs[{i}] has shape {np.shape(values)}, but generated_ids[{i}] has "
                f"{np.shape(ids)}. Give one value for each generated token."
            )


def _mask(ids: HostOrDeviceArray, length: HostOrDeviceArray) -> Array:
    """Returns a mask of the shape of `ids`, true on the first `length` of the last axis."""
    position = jnp.broadcast_to(jnp.arange(ids.shape[-1]), ids.shape)
    return position < jnp.asarray(length)[..., None]
