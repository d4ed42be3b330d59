"""Moves the tokens of padded arrays to the left. `xp` is `numpy` or `jax.numpy`."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base.checks import Shape, Values
from jaxreplay._common.pytrees import is_traced

# This is the `generated_length` of a traced rollout whose mask hides text, since that cannot raise.
HIDES_TEXT = -1
HIDDEN_TEXT_ADVICE = (
    "If a tool wrote them, make generated_mask true there and loss_mask false. To remove them, set "
    "them to the padding's id."
)


def array_module(*arguments: object) -> ModuleType:
    """Returns `jax.numpy` if the arguments hold a JAX array, and otherwise `numpy`."""
    has_jax_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))
    return jnp if has_jax_array else np


def shared_batch_shape(prompt_ids: Values, generated_ids: Values) -> Shape:
    """Returns the axes that come before the tokens'. Raises unless both arrays have the same."""
    have_token_axes = prompt_ids.ndim > 0 and generated_ids.ndim > 0
    if not have_token_axes or prompt_ids.shape[:-1] != generated_ids.shape[:-1]:
        raise ValueError(
            f"prompt_ids has shape {prompt_ids.shape} and generated_ids {generated_ids.shape}, "
            "but they must have the same leading axes, and then an axis of tokens."
        )
    return prompt_ids.shape[:-1]


def left_aligner(mask: Values, xp: ModuleType) -> Callable[[Values], Values]:
    """Returns a function that gives an array's values where `mask` is true, and then zeros.

    It works along the last axis, on arrays of the mask's shape, and keeps the values' order.
    """
    width = mask.shape[-1]
    position = xp.broadcast_to(xp.arange(width), mask.shape)
    order = xp.argsort(xp.where(mask, position, width), axis=-1)

    def align(values: Values) -> Values:
        zero_padded = xp.where(mask, values, xp.zeros_like(values))
        return xp.take_along_axis(zero_padded, order, axis=-1)

    return align


def checked_generated_length(
    generated_ids: Values, generated_mask: Values, loss_mask: Values | None, xp: ModuleType
) -> Values:
    """Returns int32[...]: how many tokens each generation has. Raises if its mask hides text.

    Some trainers have one mask for both the padding and the tools' tokens. To remove those tokens
    as padding would change the context of all later ones. Padding repeats one id, so gaps with
    several are taken for text, unless a narrower `loss_mask` shows that the two were told apart.
    """
    has_token_before = xp.cumsum(generated_mask, axis=-1) > 0
    has_token_after = xp.cumsum(generated_mask[..., ::-1], axis=-1)[..., ::-1] > 0
    is_gap = ~generated_mask & has_token_before & has_token_after
    is_first_gap = is_gap & (xp.cumsum(is_gap, axis=-1) == 1)
    first_gap_id = xp.where(is_first_gap, generated_ids, 0).sum(axis=-1, keepdims=True)
    is_text = is_gap & (generated_ids != first_gap_id)
    if loss_mask is not None:
        leaves_tokens_out = (generated_mask & ~loss_mask).any(axis=-1, keepdims=True)
        is_text &= ~leaves_tokens_out

    if not is_traced(is_text) and is_text.any():
        starts_text = is_first_gap & is_text.any(axis=-1, keepdims=True)
        index = np.argwhere(np.asarray(starts_text))[0].tolist()
        raise ValueError(
            f"generated_mask{index} is false within a generation, on tokens that are not padding. "
            + HIDDEN_TEXT_ADVICE
        )
    length = generated_mask.sum(axis=-1, dtype=np.int32)
    return xp.where(is_text.any(axis=-1), np.int32(HIDES_TEXT), length)
