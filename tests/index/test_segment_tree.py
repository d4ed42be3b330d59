"""`SegmentTree` agrees with a plain array of weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed

import jaxreplay as jxr


@pytest.mark.parametrize("capacity", [1, 2, 16, 17, 256, 257, 5000])
def test_the_tree_agrees_with_a_plain_array_after_every_set(capacity):
    rng = np.random.default_rng(capacity)
    tree, plain = jxr.SegmentTree(capacity), np.zeros(capacity)
    state = tree.init()
    for _ in range(30):
        # Whole weights, so that both sides sum exactly.
        index, weight = rng.integers(0, capacity, 20), rng.integers(0, 4, 20) ** 2
        state = tree.set(state, index, weight)
        plain[index] = 0
        np.maximum.at(plain, index, weight)
        assert tree.total(state) == plain.sum()
        np.testing.assert_array_equal(tree.get(state, np.arange(capacity)), plain)
        prefixes = rng.integers(0, 2 * plain.sum(), 50) / 2
        expected = np.searchsorted(np.cumsum(plain), prefixes, side="right")
        np.testing.assert_array_equal(tree.search(state, prefixes), expected)
    draw = tree.sample(state, KEY, 100_000)
    np.testing.assert_allclose(draw.probability, plain[draw.indices] / plain.sum(), rtol=1e-6)
    if capacity > 1:
        assert_distributed(draw.indices, plain)


def test_a_search_beyond_either_end_finds_an_index_with_weight():
    tree = jxr.SegmentTree(100)
    state = tree.set(tree.init(), [10, 70], [0.1, 0.2])
    prefixes = [-1, 0, float(tree.total(state)), 5, np.inf, np.nan]
    assert tree.search(state, prefixes).tolist() == [10, 10, 70, 70, 70, 100]
    assert tree.search(state, 0.15) == 70


def test_an_empty_tree_finds_and_draws_nothing():
    tree = jxr.SegmentTree(3)
    assert tree.search(tree.init(), [0.0]).tolist() == [3]
    assert [field.tolist() for field in tree.sample(tree.init(), KEY, 1)] == [[3], [False], [0]]


@pytest.mark.parametrize(
    ("index", "weight", "message"),
    [
        (-1, 1.0, "indices holds -1"),
        (5, 1.0, "indices holds 5"),
        (0, -1.0, "weights is -1"),
        (0, np.nan, "weights is nan"),
        (0, 1e38, "could overflow"),
    ],
)
def test_a_bad_set_raises_from_the_host_and_is_ignored_from_jax(index, weight, message):
    tree = jxr.SegmentTree(5)
    state = tree.set(tree.init(), np.arange(5), 2.0)
    with pytest.raises(ValueError, match=message):
        tree.set(state, index, weight)
    for same in (
        jax.jit(tree.set)(state, index, weight),
        tree.set(state, index, weight, mask=False),
    ):
        jax.tree.map(np.testing.assert_array_equal, same, state)


def test_trees_can_be_mapped_over_and_a_stack_is_refused_without_vmap():
    tree = jxr.SegmentTree(20)
    states = jax.vmap(lambda w: tree.set(tree.init(), jnp.array([3, 19]), w))(jnp.eye(2))
    assert jax.vmap(lambda state: tree.search(state, 0.5))(states).tolist() == [3, 19]
    with pytest.raises(ValueError, match="vmap"):
        tree.total(states)
