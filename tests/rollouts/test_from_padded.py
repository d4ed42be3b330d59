"""`Rollout.from_padded` keeps each real token with its values, wherever the padding lies."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bits

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


def from_padded(arguments):
    return jxr.Rollout.from_padded(**arguments)


def random_arguments(batch_shape):
    """The masks have gaps. The prompts' padding is junk, and so are all values on padding."""
    rng = np.random.default_rng(0)
    prompts, generations = (*batch_shape, 5), (*batch_shape, 20)
    generated_mask = rng.random(generations) < 0.6
    return {
        "prompt_ids": rng.integers(0, 99, prompts),
        "prompt_mask": rng.integers(0, 2, prompts),
        "generated_ids": np.where(generated_mask, rng.integers(0, 99, generations), 99),
        "generated_mask": generated_mask,
        "log_probs": np.where(generated_mask, -rng.random(generations), np.nan),
        "reward": rng.random(batch_shape),
        "generation_step": rng.integers(0, 9, batch_shape),
        "loss_mask": rng.integers(0, 2, generations),
        "extras": {
            "version": rng.integers(1, 9, generations),
            "value": rng.random(generations).astype(jnp.bfloat16),
        },
    }


def expected(arguments, batch_shape):
    def kept(values, mask_name, dtype):
        result = np.zeros(values.shape, dtype)
        for row in np.ndindex(batch_shape):
            pairs = zip(values[row], arguments[mask_name][row], strict=True)
            real = [value for value, is_real in pairs if is_real]
            result[row][: len(real)] = real
        return result

    return jxr.Rollout(
        kept(arguments["prompt_ids"], "prompt_mask", np.int32),
        kept(arguments["generated_ids"], "generated_mask", np.int32),
        kept(arguments["log_probs"], "generated_mask", np.float32),
        np.int32(arguments["prompt_mask"].sum(-1)),
        np.int32(arguments["generated_mask"].sum(-1)),
        np.float32(arguments["reward"]),
        np.int32(arguments["generation_step"]),
        kept(arguments["loss_mask"], "generated_mask", bool),
        {
            "version": kept(arguments["extras"]["version"], "generated_mask", np.int32),
            "value": kept(arguments["extras"]["value"], "generated_mask", jnp.bfloat16),
        },
    )


@pytest.mark.parametrize("batch_shape", [(), (0,), (50,), (2, 3)])
def test_numpy_arrays_give_numpy_arrays_of_the_real_tokens(batch_shape):
    arguments = random_arguments(batch_shape)
    before = bits(arguments)
    result = from_padded(arguments)
    assert bits(result) == bits(expected(arguments, batch_shape))
    assert all(isinstance(field, np.ndarray | np.generic) for field in jax.tree.leaves(result))
    assert bits(arguments) == before


@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "vmap"])
def test_traced_arrays_give_the_real_tokens_under_the_strictest_promotion(mapped):
    arguments = random_arguments((4, 6))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.jit(jax.vmap(from_padded) if mapped else from_padded)(arguments)
    assert bits(result) == bits(expected(arguments, (4, 6)))


# As in Tunix, prompts are padded on the left and completions on the right.
PADDED = {
    "prompt_ids": [[9, 9, 1], [2, 3, 4]],
    "prompt_mask": [[0, 0, 1], [1, 1, 1]],
    "generated_ids": [[5, 9, 9, 9], [6, 50, 51, 7]],
    "generated_mask": [[1, 0, 0, 0], [1, 1, 1, 1]],
    "log_probs": [[-1, 0, 0, 0], [-2, 0, 0, -3]],
    "reward": 1,
    "generation_step": [3, 4],
}
POLICY_MASK = [[1, 0, 0, 0], [1, 0, 0, 1]]


def test_left_padded_prompts_are_packed_next_to_their_generations():
    rollouts = from_padded(PADDED | {"loss_mask": POLICY_MASK, "reward": jnp.float32(1)})
    assert all(isinstance(field, jax.Array) for field in jax.tree.leaves(rollouts))
    packed = jxr.pack(rollouts, 9)
    assert packed.tokens.tolist() == [[2, 3, 4, 6, 50, 51, 7, 1, 5]]
    assert packed.tokens[packed.loss_mask].tolist() == [6, 7, 5]
    assert packed.log_probs[packed.loss_mask].tolist() == [-2, -3, -1]


def test_rollouts_without_the_options_fit_the_plain_example():
    buffer = jxr.fifo(2)
    state = buffer.add(buffer.init(jxr.Rollout.example(3, 4)), from_padded(PADDED))
    assert buffer.contents(state).version.tolist() == [3, 4]


@pytest.mark.parametrize("loss_mask", [None, POLICY_MASK], ids=["alone", "as both masks"])
def test_a_tools_tokens_are_not_removed_as_padding(loss_mask):
    arguments = PADDED | {"generated_mask": POLICY_MASK, "loss_mask": loss_mask}
    for convert in np.array, jnp.array:
        with pytest.raises(ValueError, match=r"generated_mask\[1, 1\] is false.*loss_mask"):
            from_padded(arguments | {"generated_ids": convert(PADDED["generated_ids"])})
    traced = jax.jit(from_padded)(arguments)
    assert traced.generated_length.tolist() == [1, -1]
    assert not traced.generated_mask[1].any()
    with pytest.raises(ValueError, match=r"Rollout 1 .*from_padded.*loss_mask"):
        jxr.pack(traced, 9)


def test_junk_is_padding_at_the_ends_and_in_gaps_that_a_loss_mask_tells_from_tools():
    ends = from_padded(PADDED | {"generated_mask": [[0, 0, 1, 0], [1, 0, 0, 0]]})
    assert ends.generated_ids.tolist() == [[9, 0, 0, 0], [6, 0, 0, 0]]
    masks = {"generated_mask": POLICY_MASK, "loss_mask": [[1, 0, 0, 0], [1, 0, 0, 0]]}
    assert from_padded(PADDED | masks).generated_ids[1].tolist() == [6, 7, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": 1}, "prompt_ids has shape () and generated_ids (2, 4)"),
        ({"prompt_ids": [1, 2, 3]}, "prompt_ids has shape (3,) and generated_ids (2, 4)"),
        ({"prompt_ids": [[1], [2, 3]]}, "prompt_ids is not an array of one shape"),
        ({"prompt_ids": np.full((2, 3), 2**40)}, "which does not fit int32"),
        ({"prompt_mask": [1, 1, 1]}, "prompt_mask has shape (3,), but prompt_ids has (2, 3)"),
        ({"prompt_mask": PADDED["prompt_ids"]}, "prompt_mask[0, 0] is 9"),
        ({"generated_ids": jnp.ones((2, 4))}, "generated_ids has dtype float32"),
        ({"generated_mask": np.ones((2, 1), bool)}, "generated_mask has shape (2, 1)"),
        ({"log_probs": np.ones((2, 7))}, "log_probs has shape (2, 7), but generated_ids has"),
        ({"log_probs": None}, "log_probs is None"),
        ({"reward": [1, 2, 3]}, "reward has shape (3,)"),
        ({"generation_step": 0.5}, "generation_step has dtype float64"),
        ({"loss_mask": True}, "loss_mask has shape ()"),
        ({"loss_mask": np.full((2, 4), 0.5)}, "loss_mask has dtype float64"),
        ({"extras": [1]}, "extras must be a dict"),
        ({"extras": {"kl": [1, 2]}}, 'extras["kl"] has shape (2,)'),
        ({"extras": {"word": np.full((2, 4), "a")}}, 'extras["word"] has dtype <U1'),
    ],
)
def test_from_padded_names_a_bad_argument(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_padded(PADDED | change)


@pytest.mark.parametrize(
    ("ids", "mask", "loss_mask"),
    [
        ([7, 50, 8, 51, 9, 0], [1, 0, 1, 0, 1, 0], None),
        ([7, 50, 51, 8, 0], [1, 0, 0, 1, 0], [1, 1, 1, 1, 0]),
    ],
    ids=["replies of one token", "swapped masks"],
)
def test_a_mask_that_would_remove_a_tools_tokens_is_refused(ids, mask, loss_mask):
    with pytest.raises(ValueError, match="on tokens that are not padding"):
        jxr.Rollout.from_padded([1], [1], ids, mask, np.zeros(len(ids)), 0, 0, loss_mask=loss_mask)


def test_a_rollout_without_the_examples_loss_mask_is_said_to_lack_it():
    replay = jxr.Stateful(jxr.fifo(4), jxr.Rollout.example(2, 2, loss_mask=True))
    with pytest.raises(ValueError, match=r"items\.loss_mask is missing"):
        replay.add(jxr.Rollout.example(2, 2))
