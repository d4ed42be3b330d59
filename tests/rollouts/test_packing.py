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


def loads(packed):
    return (packed.segment_ids > 0).sum(axis=1)


def check_balance(sizes, length, rows):
    batch = rollouts([0] * len(sizes), sizes, room=length)
    packed = jxr.pack(batch, length, rows=rows)
    assert packed.tokens.shape == (rows, length)
    counts = np.bincount(packed.source.ravel() + 1, minlength=len(sizes) + 1)
    assert counts[1:].tolist() == list(sizes)
    assert np.count_nonzero(loads(packed)) == min(rows, np.count_nonzero(sizes))
    for source, load in zip(packed.source, loads(packed), strict=True):
        shortest = min((sizes[i] for i in source[:load]), default=0)
        assert load - loads(packed).min() <= shortest


def rows_by_best_fit(sizes, length):
    room = []
    for size in sorted(sizes, reverse=True):
        tightest = min((free for free in room if free >= size), default=None)
        if tightest is None:
            room.append(length - size)
        else:
            room[room.index(tightest)] -= size
    return len(room)


def test_given_rows_are_balanced_whenever_the_rollouts_fit_them():
    rng = np.random.default_rng(0)
    for _ in range(150):
        length = rng.integers(4, 60)
        sizes = rng.integers(0, rng.integers(2, length + 2), rng.integers(1, 40))
        for spare in 0, 1, 5:
            check_balance(sizes, length, rows_by_best_fit(sizes, length) + spare)


def test_a_spare_row_is_used_when_dealing_to_the_lightest_row_would_overflow():
    """Best fit fills 20 rows with 5 + 5 and 20 with 4 + 3 + 3. The lightest row would get 11."""
    check_balance([5] * 40 + [4] * 20 + [3] * 40, length=10, rows=41)


def test_rollouts_are_swapped_to_even_out_the_rows():
    batch = rollouts([1] * 5, [2, 2, 1, 1, 1])
    assert loads(jxr.pack(batch, 12, rows=2)).tolist() == [6, 6]


def test_rows_of_log_normal_lengths_are_within_a_tenth_of_their_mean_load():
    sizes = np.clip(np.random.default_rng(0).lognormal(np.log(880), 1, 72).astype(int), 2, 8192)
    batch = rollouts(sizes // 8, sizes - sizes // 8)
    assert np.count_nonzero(loads(jxr.pack(batch, 8192, multiple_of=16))) == 13
    np.testing.assert_allclose(loads(jxr.pack(batch, 8192, rows=16)), sizes.sum() / 16, rtol=0.1)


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
    assert jxr.pack(replay.pop(3).data, 1, rows=2).source.tolist() == [[-1], [-1]]


BATCH = rollouts([2, 3, 1], [2, 4, 4])
MISTAKES = {
    "Rollout 1 has 7 tokens.*length=6": lambda: jxr.pack(BATCH, 6),
    "16 tokens take 3 rows of 8, but rows is 2": lambda: jxr.pack(BATCH, 8, rows=2),
    "not a multiple of": lambda: jxr.pack(BATCH, 8, rows=3, multiple_of=2),
    "Rollout 2 has generated_length=5": lambda: jxr.pack(
        BATCH._replace(generated_length=np.array([1, 1, 5])), 8
    ),
    "log_probs has shape": lambda: jxr.pack(BATCH._replace(log_probs=np.zeros((3, 5))), 8),
    "loss_mask has shape": lambda: jxr.pack(BATCH._replace(loss_mask=np.ones(3, bool)), 8),
    "loss_mask has dtype": lambda: jxr.pack(BATCH._replace(loss_mask=BATCH.log_probs), 8),
    r'extras."kl". has shape': lambda: jxr.pack(BATCH._replace(extras={"kl": BATCH.reward}), 8),
    "extras must be a dict": lambda: jxr.pack(BATCH._replace(extras=BATCH.log_probs), 8),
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
