"""`pack` keeps every token of every rollout, and a loss on its rows is the padded one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import keys

import jaxreplay as jxr

VOCABULARY, WIDTH = 20, 8


def rollouts(prompts, generations, room=None):
    rng = np.random.default_rng(0)
    return jxr.Rollout.from_lists(
        [rng.integers(1, VOCABULARY, n) for n in prompts],
        [rng.integers(1, VOCABULARY, n) for n in generations],
        [-rng.random(n) for n in generations],
        reward=rng.random(len(prompts)),
        generation_step=0,
        max_prompt_length=room or max(prompts),
        max_generated_length=room or max(generations),
        pad_id=VOCABULARY - 1,
    )


def test_pack_gives_the_rows_of_a_case_worked_by_hand():
    batch = jxr.Rollout.from_lists(
        [[1], [], [4, 5], [9]],
        [[2], [], [6, 7], []],
        [[-0.5], [], [-1, -2], []],
        reward=0,
        generation_step=0,
        max_prompt_length=3,
        max_generated_length=3,
    )
    square = jax.tree.map(lambda field: jnp.asarray(field).reshape(2, 2, *field.shape[1:]), batch)
    assert jax.tree.map(np.ndarray.tolist, jxr.pack(square, 5, multiple_of=3)) == jxr.Packed(
        tokens=[[4, 5, 6, 7, 9], [1, 2, 0, 0, 0], [0] * 5],
        segment_ids=[[1, 1, 1, 1, 2], [1, 1, 0, 0, 0], [0] * 5],
        positions=[[0, 1, 2, 3, 0], [0, 1, 0, 0, 0], [0] * 5],
        loss_mask=[[0, 0, 1, 1, 0], [0, 1, 0, 0, 0], [0] * 5],
        log_probs=[[0, 0, -1, -2, 0], [0, -0.5, 0, 0, 0], [0] * 5],
        source=[[2, 2, 2, 2, 3], [0, 0, -1, -1, -1], [-1] * 5],
    )


@pytest.mark.parametrize("seed", range(5))
def test_pack_fills_its_rows_with_rollouts_of_log_normal_lengths(seed):
    sizes = np.random.default_rng(seed).lognormal(5, 1, 512).astype(int) + 2
    packed = jxr.pack(rollouts(sizes // 4 + 1, sizes - sizes // 4 - 1), sizes.max())
    assert np.bincount(packed.source.ravel() + 1)[1:].tolist() == sizes.tolist()
    assert (packed.segment_ids > 0).mean() >= 0.95


def log_probs(tokens, positions, visible):
    """Of each token given the earlier ones, by one layer of attention. The first is junk."""
    embed, place, query, key, value, out = (
        jax.random.normal(each, (VOCABULARY, WIDTH)) for each in keys(6)
    )
    x = embed[tokens] + place[positions]
    scores = (x @ query[:WIDTH]) @ (x @ key[:WIDTH]).T / WIDTH
    seen = jax.nn.softmax(jnp.where(visible & jnp.tri(len(x), dtype=bool), scores, -1e9))
    predicted = jax.nn.log_softmax((x + seen @ x @ value[:WIDTH]) @ out.T / WIDTH)
    return jnp.roll(predicted, 1, axis=0)[jnp.arange(len(x)), tokens]


def test_a_loss_on_packed_rows_equals_the_padded_one():
    batch = rollouts([3, 1, 6, 2, 4, 2, 1], [5, 2, 7, 0, 1, 8, 3], room=8)

    def padded_loss(one):
        real = jnp.concatenate([one.prompt_mask, one.generated_mask])
        order = jnp.argsort(~real, stable=True)  # Closes the gap after the prompt.
        tokens = jnp.concatenate([one.prompt_ids, one.generated_ids])[order]
        new = log_probs(tokens, jnp.arange(16), True)[one.prompt_length + jnp.arange(8)]
        return jnp.sum(one.reward * jnp.exp(new - one.log_probs), where=one.generated_mask)

    def packed_loss(row):
        new = log_probs(
            row.tokens, row.positions, row.segment_ids[:, None] == row.segment_ids[None]
        )
        reward = jnp.asarray(batch.reward)[row.source]
        return jnp.sum(reward * jnp.exp(new - row.log_probs), where=row.loss_mask)

    packed = jxr.pack(batch, 16, rows=4)
    assert packed.segment_ids.max() > 1
    np.testing.assert_allclose(
        jax.jit(jax.vmap(packed_loss))(packed).sum(),
        jax.jit(jax.vmap(padded_loss))(batch).sum(),
        rtol=1e-5,
    )


def test_a_batch_of_invalid_rows_gives_one_empty_row():
    replay = jxr.Stateful(jxr.fifo(4), jxr.Rollout.example(2, 2))
    assert jxr.pack(replay.pop(3).data, 3).source.tolist() == [[-1, -1, -1]]


BATCH = rollouts([2, 3, 1], [2, 4, 4])
MISTAKES = {
    "Rollout 1 has 7 tokens.*length=6": lambda: jxr.pack(BATCH, 6),
    "16 tokens take 3 rows of 8, but rows is 2": lambda: jxr.pack(BATCH, 8, rows=2),
    "not a multiple of": lambda: jxr.pack(BATCH, 8, rows=3, multiple_of=2),
    "Rollout 2 has generated_length=5": lambda: jxr.pack(
        BATCH._replace(generated_length=np.array([1, 1, 5])), 8
    ),
    "log_probs has shape": lambda: jxr.pack(BATCH._replace(log_probs=np.zeros((3, 5))), 8),
    "must be a jxr.Rollout": lambda: jxr.pack(BATCH._asdict(), 8),
    "outside jit": lambda: jax.jit(lambda batch: jxr.pack(batch, 8))(BATCH),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_pack_names_a_bad_argument_or_rollout(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()


def test_the_first_token_of_a_rollout_with_no_prompt_is_not_in_the_loss():
    packed = jxr.pack(rollouts([2, 0, 0], [2, 3, 1]), 8)
    assert packed.positions.tolist() == [[0, 1, 2, 3, 0, 1, 2, 0]]
    assert packed.loss_mask.astype(int).tolist() == [[0, 0, 1, 1, 0, 1, 1, 0]]
