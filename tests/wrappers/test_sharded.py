"""`Sharded` on four CPU devices, against one buffer that holds everything."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import FOUR_BITS, since
from helpers import KEY, assert_distributed, bits, counts, keys
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay._backend.versions import shard_map
from jaxreplay._base.count import Count

pytestmark = pytest.mark.usefixtures("quick_compile")

FOUR = jax.make_mesh((4,), ("data",))
TWO = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))  # Automatic axes.
WEIGHTED = jxr.Sharded(jxr.prioritized(5, alpha=1, epsilon=0, max_staleness=1), FOUR, "data")
ITEMS = np.arange(24)  # Six for each shard.
# Shard 0 wraps and has 97% of the weight, shard 1 stays empty, and 2 and 3 are uneven.
PRIORITY = np.zeros(24)
PRIORITY[[0, 1, 2, 3, 4, 5, 12, 18, 19]] = 50, 10, 20, 30, 7, 30, 1, 0.5, 1.5
STORED = np.where(ITEMS == 0, 0, PRIORITY)
STEP = jxr.Step(0, 0, 0.0, 0, False, False)
COLLECTIVE = re.compile(r"= (.*) (?:all-\w+|all-to-all|reduce-scatter|collective-\w+)\(")


@pytest.fixture
def state(quick_compile):
    return WEIGHTED.add(WEIGHTED.init(0), ITEMS, priority=PRIORITY, mask=PRIORITY > 0)


def priorities(buffer, state):
    stored = buffer.contents(state).trim()
    return dict(zip(stored.data.tolist(), stored.priority.tolist(), strict=True))


@pytest.mark.parametrize("by", [None, jxr.Uniform()], ids=["prioritized", "uniform"])
def test_every_part_of_a_batch_has_the_global_probabilities(state, by):
    batch = WEIGHTED.sample(state, KEY, 200_000, by=by)
    weights = STORED if by is None else STORED > 0
    assert batch.data.sharding.spec == P("data")
    for part in batch.data.addressable_shards:
        assert_distributed(part.data, weights)
    drawn = np.asarray(batch.data)
    assert_distributed(drawn[::2] * 24 + drawn[1::2], np.outer(weights, weights))
    np.testing.assert_allclose(batch.probability, (weights / weights.sum())[drawn], rtol=1e-6)
    np.testing.assert_allclose(batch.importance_weights(1), weights[18] / weights[drawn], rtol=1e-5)


@pytest.mark.parametrize("by", [None, jxr.Uniform()], ids=["prioritized", "uniform"])
def test_local_draws_have_each_shards_own_probabilities_and_report_those_of_the_whole_batch(
    state, by
):
    batch = WEIGHTED.sample(state, KEY, 80_000, by=by, local=True)
    weights = (STORED if by is None else STORED > 0).reshape(4, 6)
    assert batch.data.sharding.spec == P("data")
    drawn, valid = np.reshape(jax.device_get((batch.data, batch.valid)), (2, 4, -1))
    assert valid.mean(axis=1).tolist() == [1, 0, 1, 1]
    assert set(drawn[2]) == {12}
    assert_distributed((drawn[0] % 6) * 6 + drawn[3] - 18, np.outer(weights[0], weights[3]))
    chance = (weights / np.maximum(weights.sum(1, keepdims=True), 1) / 4).ravel()
    np.testing.assert_allclose(batch.probability, (chance[drawn] * valid).ravel(), rtol=1e-6)
    updated = priorities(WEIGHTED, WEIGHTED.update_priorities(state, batch.ids, batch.data + 0.5))
    assert updated == {item: item + 0.5 for item in np.flatnonzero(STORED)}


def test_an_update_may_have_any_number_of_ids(state):
    ids = jax.device_get(WEIGHTED.contents(state).ids)[:3]
    updated = priorities(WEIGHTED, WEIGHTED.update_priorities(state, ids, [7, 8, 9]))
    assert [updated[item] for item in (1, 2, 3, 4)] == [7, 8, 9, 7]


def test_gradients_flow_back_to_the_shard_that_gave_a_row():
    buffer = jxr.Sharded(jxr.uniform(1), TWO, "data")

    def loss(rows):
        state = buffer.add(buffer.init(0.0), rows, mask=np.array([False, True]))
        return (buffer.sample(state, KEY, 2).data ** 2).sum()

    assert jax.jit(jax.grad(loss))(jnp.array([3.0, 5.0])).tolist() == [0, 20]


@pytest.mark.slow
def test_a_predicate_reads_a_tiled_store_on_a_mesh_with_explicit_axes():
    buffer = jxr.Sharded(jxr.uniform(4096), jax.make_mesh((4,), ("data",)), "data")
    rows = {"obs": np.arange(256.0).reshape(4, 64), "reward": np.ones(4)}
    state = buffer.add(buffer.init({"obs": np.zeros(64), "reward": 0.0}), rows)
    assert buffer.size(buffer.evict(state, lambda item: item["obs"][0] > 70)) == 2


def test_an_empty_buffer_gives_invalid_rows_of_zeros():
    empty = WEIGHTED.init(0)
    assert not any(leaf.any() for leaf in jax.tree.leaves(WEIGHTED.sample(empty, KEY, 8)))
    assert not WEIGHTED.can_sample(empty)
    for leaf in jax.tree.leaves(empty):
        assert [len(part.data) for part in leaf.addressable_shards] == [1] * 4


def test_ids_reach_the_shard_that_owns_the_item(state):
    state, receipt = WEIGHTED.offer(state, 100 + ITEMS, mask=ITEMS % 6 == 0)
    assert priorities(WEIGHTED, state)[106] == 50  # The default is the largest of any shard.
    assert WEIGHTED.get(state, receipt.ids).trim().data.tolist() == [100, 106, 112, 118]
    state = WEIGHTED.update_priorities(state, receipt.ids, ITEMS, mask=ITEMS > 0)
    state = WEIGHTED.evict(state, receipt.ids, mask=ITEMS == 12)
    state = WEIGHTED.evict(state, lambda x: (x > 2) & (x < 19))
    assert priorities(WEIGHTED, state) == {2: 20, 100: 50, 106: 6, 19: 1.5, 118: 18}
    assert (WEIGHTED.size(state), WEIGHTED.total_weight(state)) == (5, 95.5)
    assert [WEIGHTED.can_sample(state, n) for n in (5, 6)] == [True, False]
    assert counts(WEIGHTED.stats(state)) == {"added": 13, "displaced": 2, "evicted": 6}
    assert WEIGHTED.size(WEIGHTED.set_version(state, 2)) == 0


def test_counts_add_up_past_2_to_the_32():
    low = np.uint32([2**32 - 1, 2**32 - 5, 70_000, 0])
    assert int(Count(jnp.uint32([1, 0, 2, 0]), jnp.asarray(low)).sum()) == (
        3 * 2**32 + sum(low.tolist())
    )


def test_rows_arrive_with_every_bit():
    buffer = jxr.Sharded(jxr.uniform(1), TWO, "data")
    item = {"x": np.array([-0.0, np.nan, 1e-40], jnp.bfloat16), "flag": np.True_}
    item |= {
        "z": np.complex64([1 - 2j]),
        "few": [np.array([-3], t) for t in FOUR_BITS[:1]],
        "no": np.int32([]),
    }
    pair = jax.tree.map(lambda x: np.stack([x, x]), item)
    state = buffer.add(buffer.init(item), pair, mask=np.array([False, True]))
    assert bits(buffer.sample(state, KEY, 2).data) == bits(pair)


def trajectories(mesh, length):
    envs = 4 // mesh.shape["data"]
    view, sampler = jxr.NStep(2, 0.5, history=2), jxr.Prioritized(1, 0)
    inner = jxr.TrajectoryBuffer(length * envs, num_envs=envs, view=view, sampler=sampler)
    return inner if len(mesh.devices.flat) == 1 else jxr.Sharded(inner, mesh, "data")


def play(buffer, state, start):
    obs = np.arange(start, start + 8)[:, None] + np.array([[0, 100, 200, 300]])
    steps = jxr.Step(obs, obs, obs / 2, obs + 1, obs % 9 == 4, obs < 0)
    return buffer.add(state, steps, mask=(obs < 203) | (obs > 207), priority=obs + 1)


def windows(buffer, state):
    stored = buffer.contents(state).trim()
    columns = [column.tolist() for column in (*stored.data[:5], stored.priority)]
    return sorted(zip(*columns, strict=True))


@pytest.mark.slow
def test_trajectories_match_one_buffer_also_after_loading_on_fewer_devices(tmp_path):
    one, four = trajectories(jax.make_mesh((1,), ("data",)), 7), trajectories(FOUR, 7)
    cut = np.array([True, False, False, False])
    whole, split = (b.end_episodes(play(b, b.init(STEP), 0), cut) for b in (one, four))
    assert windows(four, split) == windows(one, whole)
    weights = np.zeros(400)
    weights[[row[1] for row in windows(one, whole)]] = [row[-1] for row in windows(one, whole)]
    assert_distributed(four.sample(split, KEY, 20_000).data.action, weights)

    jxr.save(tmp_path, four, split)
    two = trajectories(TWO, 7)
    split = jxr.load(tmp_path, two, STEP)
    assert windows(two, split) == windows(one, whole)
    whole, split = play(one, whole, 8), play(two, split, 8)
    assert windows(two, split) == windows(one, whole)
    assert counts(two.stats(split)) == counts(one.stats(whole))
    with pytest.raises(ValueError, match=r"holds 7 observations of one environment.* room for 6"):
        jxr.load(tmp_path, trajectories(TWO, 6), STEP)
    with pytest.raises(ValueError, match="has 4 environments in all"):
        jxr.load(tmp_path, jxr.Sharded(four.buffer, TWO, "data"), STEP)


def test_a_checkpoint_of_four_devices_loads_on_four_and_on_two(state, tmp_path):
    jxr.save(tmp_path, WEIGHTED, state)
    again = jxr.load(tmp_path, WEIGHTED, 0)
    assert bits(again) == bits(state)
    assert [leaf.sharding.spec[0] for leaf in jax.tree.leaves(again)] == ["data"] * len(bits(state))

    two = jxr.Sharded(WEIGHTED.buffer, TWO, "data")
    dealt = jxr.load(tmp_path, two, 0)
    assert priorities(two, dealt) == {i: STORED[i] for i in np.flatnonzero(STORED)}
    assert (two.total_weight(dealt), counts(two.stats(dealt))) == (
        100,
        {"added": 9, "displaced": 1},
    )
    assert not two.get(dealt, jax.device_get(WEIGHTED.contents(state).ids)).valid.any()
    assert two.get(dealt, two.contents(dealt).ids).valid.sum() == 8
    # Shard 0 took 1 to 4. In shard 1, item 18 is the only one that had a later neighbour.
    kept = priorities(two, two.add(dealt, np.arange(50, 54)))
    assert (sorted(kept), kept[50]) == ([2, 3, 4, 5, 12, 19, 50, 51, 52, 53], 50)
    with pytest.raises(ValueError, match="holds 8 items, but this buffer has room for 6"):
        jxr.load(tmp_path, jxr.Sharded(jxr.prioritized(3, 1, 0, max_staleness=1), TWO, "data"), 0)


def test_each_shard_is_resized_in_place(state):
    smaller = jxr.Sharded(jxr.uniform(2), FOUR, "data")
    assert sorted(priorities(smaller, jxr.resize(WEIGHTED, state, smaller))) == [4, 5, 12, 18, 19]


def cycle(capacity, n, **options):
    buffer = jxr.Sharded(jxr.prioritized(capacity), FOUR, "data")

    def step(state, key):
        state = buffer.add(state, jnp.ones((8, 7), out_sharding=P("data")))
        batch = buffer.sample(state, key, n, **options)
        return buffer.update_priorities(state, batch.ids, batch.data[:, 0]), batch

    loop = jax.jit(lambda state: jax.lax.scan(step, state, keys(3)), donate_argnums=0)
    with jax.set_mesh(FOUR):
        return loop.lower(jax.eval_shape(buffer.init, np.zeros(7))).compile()


def traffic(program):
    """The bytes that one device gets from each kind of collective, read from the program."""
    total = 0
    for shapes in COLLECTIVE.findall(program):
        for kind, dims in re.findall(r"(\w+)\[([\d,]*)\]", shapes):
            width = 1 if kind == "pred" else int(kind[1:]) // 8
            total += width * np.prod([int(size) for size in dims.split(",") if size], dtype=int)
    return total


@pytest.mark.slow
@pytest.mark.optimized
@since(0, 9)
def test_traffic_follows_the_batch_and_not_the_capacity_and_nothing_is_copied():
    for capacity, n in [(2**8, 64), (2**18, 32)]:
        program = cycle(capacity, n)
        assert traffic(program.as_text()) == n * (28 + 41) + 4 * 4 + 4  # As in docs/scale.md.
    assert program.memory_analysis().temp_size_in_bytes < capacity


@pytest.mark.slow
@since(0, 9)
def test_a_step_has_four_collectives_and_local_draws_move_no_item():
    assert len(COLLECTIVE.findall(cycle(2**8, 64).as_text())) == 4
    assert traffic(cycle(2**8, 64, local=True).as_text()) == 64 * 16 + 4


def goal():
    return jxr.Hindsight(
        lambda o: o, lambda s, g: s.reward, relabel_fn=lambda o, g: g, strategy="final"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer",
    [
        jxr.prioritized(9),
        jxr.roulette(9, temperature=1.0, unique=True, max_staleness=3),
        jxr.reservoir(9),
        jxr.TrajectoryBuffer(9, view=goal(), sampler=jxr.Prioritized()),
    ],
    ids=["prioritized", "softmax top-k", "reservoir", "trajectories"],
)
def test_plain_methods_work_in_a_users_own_shard_map(buffer):
    plain = isinstance(buffer, jxr.Buffer)

    def step(state, x):
        items, key = x
        rows = items if plain else jxr.Step(*[items[:, None]] * 4, *[items[:, None] >= 0] * 2)
        state = buffer.add(state, rows, priority=1.0, key=key)
        batch = buffer.sample(state, key, 4)
        state = buffer.update_priorities(state, batch.ids, 2.0)
        if plain:
            state, _ = buffer.pop(buffer.set_version(state, 0), key, 1)
            state = buffer.evict(state, lambda x: x % 5 == 0)
        return state, batch.data if plain else batch.data.action

    def device(state, items):
        state = jax.tree.map(lambda leaf: leaf[0], state)
        state, drawn = jax.lax.scan(step, state, (items.reshape(2, 3), keys(2)))
        return drawn, buffer.size(state)[None]

    states = jax.vmap(lambda: buffer.init(0 if plain else STEP), axis_size=4)()
    args = jax.device_put((states, ITEMS), jax.NamedSharding(FOUR, P("data")))
    drawn, sizes = jax.jit(shard_map(device, FOUR, P("data"), P("data"), check=True))(*args)
    assert (np.reshape(np.asarray(drawn), (4, -1)) // 6 == np.arange(4)[:, None]).all()
    assert all(2 <= size <= 4 for size in sizes.tolist())


MISTAKES = {
    "unique cannot be sharded": lambda _: jxr.Sharded(jxr.uniform(4, unique=True), FOUR, "data"),
    "shards share no strict order": lambda _: jxr.Sharded(jxr.fifo(4), FOUR, "data"),
    "it chooses among all items": lambda _: jxr.Sharded(jxr.reservoir(4), FOUR, "data"),
    "'batch' is not one of": lambda _: jxr.Sharded(jxr.uniform(4), FOUR, "batch"),
    "all shards must be at most": lambda _: jxr.Sharded(jxr.uniform(2**30), FOUR, "data"),
    "Highest.. cannot be sharded": lambda s: WEIGHTED.sample(s, KEY, 4, by=jxr.Highest()),
    "replace=False cannot": lambda s: WEIGHTED.sample(s, KEY, 4, replace=False),
    "pop cannot be sharded": lambda s: WEIGHTED.pop(s, KEY, 4),
    "n is 6, but must be a multiple of 4": lambda s: WEIGHTED.sample(s, KEY, 6),
    "number of items is 1, but": lambda s: WEIGHTED.add(s, 3),
    "state has 4 shards": lambda s: jxr.Sharded(WEIGHTED.buffer, TWO, "data").size(s),
    "and not a Sharded": lambda _: jxr.Stateful(WEIGHTED, 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_be_sharded_is_refused_with_the_reason(state, message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](state)
