"""A record for training language models."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxreplay._base import checks
from jaxreplay._rollouts.padding import pad_named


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

    prompt_ids: Any
    generated_ids: Any
    log_probs: Any
    prompt_length: Any
    generated_length: Any
    reward: Any
    generation_step: Any

    @property
    def prompt_mask(self) -> Array:
        """bool[..., max_prompt_length]: which prompt tokens are real."""
        return _mask(self.prompt_ids, self.prompt_length)

    @property
    def generated_mask(self) -> Array:
        """bool[..., max_generated_length]: which generated tokens are real."""
        return _mask(self.generated_ids, self.generated_length)

    @classmethod
    def example(cls, max_prompt_length: int, max_generated_length: int) -> "Rollout":
        """Returns one empty rollout, for a buffer's `init`."""
        batch = cls.from_lists(
            [[]],
            [[]],
            [[]],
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
        n = len(prompt_ids)
        if not n == len(generated_ids) == len(log_probs):
            raise ValueError(
                f"There are {n} prompts, {len(generated_ids)} generations and {len(log_probs)} "
                "lists of log_probs, but each rollout has one of each."
            )
        prompts = _cut("prompt_ids", prompt_ids, max_prompt_length, truncate, keep_end=True)
        tokens = _cut("generated_ids", generated_ids, max_generated_length, truncate)
        for i, (ids, values) in enumerate(zip(generated_ids, log_probs, strict=True)):
            if np.shape(ids) != np.shape(values):
                raise ValueError(
                    f"log_probs[{i}] has shape {np.shape(values)}, but generated_ids[{i}] has "
                    f"{np.shape(ids)}. Give one value for each generated token."
                )
        scores = _cut("log_probs", log_probs, max_generated_length, truncate)

        def column(name: str, value: ArrayLike, dtype: type) -> np.ndarray:
            return np.array(np.broadcast_to(checks.per_row(value, dtype, name, (n,)), n), dtype)

        as_ids: dict[str, Any] = {"value": pad_id, "dtype": np.int32}
        return cls(
            pad_named("prompt_ids", prompts, lengths=max_prompt_length, **as_ids),
            pad_named("generated_ids", tokens, lengths=max_generated_length, **as_ids),
            pad_named("log_probs", scores, lengths=max_generated_length, dtype=np.float32),
            np.array([len(prompt) for prompt in prompts], np.int32),
            np.array([len(generation) for generation in tokens], np.int32),
            column("reward", reward, np.float32),
            column("generation_step", generation_step, np.int32),
        )


def _cut(
    name: str, sequences: Sequence[Any], most: int, truncate: bool, keep_end: bool = False
) -> list[np.ndarray]:
    most = checks.whole_number(f"The maximum length of {name}", most)
    result = []
    for i, given in enumerate(sequences):
        sequence = np.asarray(checks.as_array(given, f"{name}[{i}]"))
        if sequence.ndim != 1:
            raise ValueError(f"{name}[{i}] has shape {sequence.shape}, but must be one sequence.")
        if len(sequence) > most and not truncate:
            raise ValueError(
                f"{name}[{i}] has {len(sequence)} tokens, but the maximum is {most}. "
                "Raise it, or pass truncate=True."
            )
        result.append(sequence[-most:] if keep_end else sequence[:most])
    return result


def _mask(ids: Any, length: Any) -> Array:
    position = jnp.broadcast_to(jnp.arange(ids.shape[-1]), ids.shape)
    return position < jnp.asarray(length)[..., None]
