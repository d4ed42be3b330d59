"""`stack_pad` and `Rollout` pad ragged arrays, and keep their values, dtypes and lengths."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_stack_pad_keeps_integers_even_beside_an_empty_list():
    result = jxr.stack_pad([[1, 2], [], (3,)], value=-1)
    assert (result.dtype.kind, result.tolist()) == ("i", [[1, 2], [-1, -1], [3, -1]])
    assert jxr.stack_pad([np.uint8([1]), np.uint8([])]).dtype == np.uint8
    assert jxr.stack_pad([jnp.ones(2, jnp.bfloat16)], lengths=3).dtype == jnp.bfloat16
    assert jxr.stack_pad([[1], [2.5]], dtype=np.float16).dtype == np.float16


def test_stack_pad_grows_chosen_axes_to_the_longest_or_to_given_lengths():
    arrays = [np.ones((1, 2, 3), int), np.full((2, 2, 1), 2)]
    result = jxr.stack_pad(arrays, axes=(0, -1), lengths=(None, 4))
    expected = [
        np.pad(arrays[0], [(0, 1), (0, 0), (0, 1)]),
        np.pad(arrays[1], [(0, 0), (0, 0), (0, 3)]),
    ]
    np.testing.assert_array_equal(result, expected)
    assert jxr.stack_pad(arrays).shape == (2, 2, 2, 3)
    assert jxr.stack_pad([1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([np.ones((1, 2)), np.ones((2, 3))], {"axes": 0}, "arrays[1] has shape (2, 3)"),
        ([[1], [[1]]], {}, "arrays[1] has shape (1, 1)"),
        ([[1], [1, 2, 3]], {"lengths": 2}, "arrays[1] has length 3 on axis 0"),
        ([[1]], {"value": 0.5}, "value has dtype float64"),
        ([np.uint8([1])], {"value": -1}, "value is -1, which does not fit uint8"),
        ([[1], [300]], {"dtype": np.int8}, "arrays[1][0] is 300"),
        ([[1]], {"axes": 1}, "An axis must be at most 0"),
        ([[1]], {"lengths": [1, 2]}, "one length for each"),
        ([], {}, "arrays is empty"),
    ],
)
def test_stack_pad_names_what_cannot_be_stacked(arrays, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jxr.stack_pad(arrays, **options)


LISTS = {
    "prompt_ids": [[1, 2, 3], [4]],
    "generated_ids": [[5], [6, 0, 8]],
    "log_probs": [[-0.5], [-1.0, -2.0, -3.0]],
    "reward": [1, 0.5],
    "generation_step": 7,
    "max_prompt_length": 3,
    "max_generated_length": 4,
}


def test_rollouts_pass_through_a_buffer_with_masks_that_go_by_length():
    buffer, rollouts = jxr.versioned(4, 1), jxr.Rollout.from_lists(**LISTS)
    state = buffer.init(jxr.Rollout.example(3, 4))
    state = buffer.add(state, rollouts, version=rollouts.generation_step)
    data = buffer.pop(state, None, 3)[1].data
    assert data.prompt_mask.sum(axis=1).tolist() == [3, 1, 0]
    assert data.generated_mask.tolist() == [[1, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0]]
    total = jax.jit(jax.vmap(lambda one: jnp.sum(one.log_probs, where=one.generated_mask)))
    assert total(data).tolist() == [-0.5, -6, 0]


def test_truncation_keeps_the_end_of_a_prompt_and_the_start_of_a_generation():
    short = {"max_prompt_length": 2, "max_generated_length": 2}
    batch = jxr.Rollout.from_lists(**LISTS | short, truncate=True, pad_id=9)
    assert (batch.prompt_ids.tolist(), batch.generated_ids.tolist()) == (
        [[2, 3], [4, 9]],
        [[5, 9], [6, 0]],
    )
    assert (batch.log_probs[1].tolist(), batch.generated_length.tolist()) == ([-1, -2], [1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_prompt_length": 2}, "prompt_ids[0] has 3 tokens, but the maximum is 2"),
        ({"max_generated_length": 2}, "generated_ids[1] has 3 tokens"),
        ({"log_probs": [[-1.0], [-1.0]]}, "log_probs[1] has shape (1,)"),
        ({"log_probs": [[-1.0]]}, "2 prompts, 2 generations and 1 lists"),
        ({"prompt_ids": [1, 2]}, "prompt_ids[0] has shape (), but must be one sequence"),
        ({"prompt_ids": [[1.5], [2]]}, "prompt_ids[0] has dtype float64"),
        ({"reward": [1, 2, 3]}, "reward has shape (3,)"),
    ],
)
def test_from_lists_names_a_bad_rollout(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jxr.Rollout.from_lists(**LISTS | change)
