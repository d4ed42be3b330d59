"""The code that only an accelerator gets gives the results of the model, and a CPU's bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_if_on, keeping_subnormals
from helpers import KEY, bits, counts, filled, held
from model import Model

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

SUBNORMAL, TINY = np.float32(1e-40), np.finfo(np.float32).tiny
ROWS = 600  # A whole block, and part of another.
BATCHED = {
    "lowest": jxr.roulette(300),
    "lowest, tiny": jxr.roulette(3),
    "top_k": jxr.top_k(300),
    "top_k, tiny": jxr.top_k(3),
    "unique, oldest": jxr.uniform(40, unique=True),
    "unique, reject": jxr.shuffle(300, unique=True),
}


def batches(rng):
    """Keys and priorities, with many ties. Some make each row displace the one before it."""
    turn = np.arange(ROWS)
    yield rng.integers(0, 200, ROWS), rng.integers(0, 9, ROWS)
    yield rng.integers(0, 2000, ROWS), rng.integers(0, 50, ROWS)
    yield turn % 41, 50 + turn
    yield rng.integers(0, 5, ROWS), 600 + rng.integers(0, 40, ROWS) + turn // 3
    yield 3000 + turn, 900 - turn


@pytest.mark.slow
@pytest.mark.parametrize("name", BATCHED)
def test_a_batched_add_equals_its_rows_added_one_at_a_time(name):
    buffer, rng = BATCHED[name], np.random.default_rng(0)
    model, state = Model(buffer), buffer.init(0)
    for items, priority in batches(rng):
        mask, priority = rng.random(ROWS) < 0.9, np.float32(priority)
        by_rows = buffer.offer(state, items, priority=priority, mask=mask)
        with as_if_on("cuda"):
            state, receipt = buffer.offer(state, items, priority=priority, mask=mask)
        rows = zip(items.tolist(), priority.tolist(), mask, strict=True)
        accepted = [bool(m and model.add(item, score, None, None)) for item, score, m in rows]
        assert receipt.accepted.tolist() == accepted
        assert held(buffer, state) == [entry.item for entry in model.entries]
        assert counts(buffer.stats(state)) == {k: n for k, n in model.counts.items() if n}
        assert bits((state, receipt)) == bits(by_rows)
        state = buffer.evict(state, lambda item: item % 7 == 0)
        model.remove([entry for entry in model.entries if entry.item % 7 == 0], "evicted")


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer",
    [
        jxr.prioritized(1279),
        jxr.roulette(1279, temperature=0.5, unique=True),
        jxr.TrajectoryBuffer(
            1276, num_envs=4, view=jxr.NStep(3, 0.5, 2), sampler=jxr.Prioritized()
        ),
    ],
    ids=["prioritized", "softmax top-k", "trajectories"],
)
def test_a_tpus_code_gives_a_cpus_bits_on_tiled_arrays(buffer):
    obs = np.random.default_rng(0).integers(0, 2, (8, 65, 4, 11)).astype(np.float32)
    scalars = obs[:, 1:].sum(axis=-1)
    rows = jxr.Step(obs[:, :-1], scalars, scalars, obs[:, 1:], scalars > 8, scalars < 0)
    example = jax.tree.map(lambda field: field[0, 0, 0], rows)
    if isinstance(buffer, jxr.Buffer):
        rows = jax.tree.map(lambda field: field.reshape(8, 256, *field.shape[3:]), rows)

    def step(state, x):
        key, rows = x
        state = buffer.add(state, rows, priority=rows.reward)
        batch = buffer.sample(state, key, 64)
        state = buffer.update_priorities(state, batch.ids, jnp.arange(64.0) % 5)
        if isinstance(buffer, jxr.Buffer):
            state, _ = buffer.pop(state, key, 4)
        return state, batch

    def run():
        return jax.lax.scan(step, buffer.init(example), (jax.random.split(KEY, 8), rows))

    with as_if_on("tpu"):
        theirs = jax.jit(run)()
    assert theirs[1].valid.all()
    assert bits(theirs) == bits(jax.jit(run)())


def test_the_imitated_accelerator_takes_its_branches_and_scatters_in_reverse():
    with as_if_on("cuda"):
        index, rows = jnp.array([1, 1]), jnp.array([5, 6])
        assert jax.jit(lambda x: x.at[index].set(rows))(jnp.zeros(2, int)).tolist() == [0, 5]
        assert jax.jit(lambda x: x.at[index].set(7, unique_indices=True))(rows).tolist() == [1, 7]
    with keeping_subnormals():
        assert np.asarray(jnp.asarray(SUBNORMAL) * 2) == 2 * SUBNORMAL


@pytest.fixture(params=["flushed", "kept"])
def subnormals(request):
    with keeping_subnormals() if request.param == "kept" else as_if_on("cpu"):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("subnormals")
def test_subnormal_scores_have_their_true_order():
    buffer = jxr.top_k(2, unique=False)
    state = filled(buffer, [0, 1, 2], priority=np.float32([0, -SUBNORMAL, SUBNORMAL]))
    assert buffer.sample(state, None, 2, by=jxr.Highest()).data.tolist() == [2, 0]


@pytest.mark.usefixtures("subnormals")
def test_a_subnormal_weight_is_0_and_a_negative_one_is_refused():
    buffer = jxr.prioritized(3, alpha=0.5, epsilon=0)
    state = filled(buffer, [0, 1], priority=jnp.asarray([SUBNORMAL, -SUBNORMAL]))
    assert counts(buffer.stats(state)) == {"added": 1, "refused_invalid": 1}
    assert not buffer.can_sample(state)
    tree = jxr.SegmentTree(3)
    assert not tree.sample(tree.set(tree.init(), 1, SUBNORMAL), KEY, 1).valid.any()


@pytest.mark.usefixtures("subnormals")
def test_the_smallest_total_still_leads_to_the_item_that_has_it():
    tree = jxr.SegmentTree(3)
    state = tree.set(tree.init(), 1, TINY)
    assert tree.search(state, [0, TINY, 1]).tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("subnormals")
def test_a_subnormal_difference_between_observations_cuts_no_episode():
    buffer, zero = jxr.TrajectoryBuffer(4), np.float32(0)
    step = jxr.Step(zero, 0, 0.0, SUBNORMAL, False, False)
    assert buffer.stats(buffer.add(buffer.add(buffer.init(step), step), step)).cuts == 0
