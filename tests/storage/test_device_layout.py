"""Fields that share an array come back as they went in, and cost no more than their bytes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import FOUR_BITS
from helpers import KEY, bits, compilations, held

import jaxreplay as jxr
from jaxreplay._storage import storage

quickly = pytest.mark.usefixtures("quick_compile")

SHAPES = [(), (1,), (2, 3), (0,), (600,)]  # The last is too large to share an array.
DTYPES = [bool, np.uint8, np.int8, np.int32, np.float16, np.float32, np.complex64]
NARROW = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, *FOUR_BITS]


def noise(rng, dtype, shape):
    """Any bits, so floats include NaNs with payloads, and numbers too small to be normal."""
    if dtype is bool:
        return rng.random(shape) < 0.5
    bytes_ = rng.choice(np.uint8([0, 1, 0x7F, 0x80, 0xFF]), (*shape, np.dtype(dtype).itemsize))
    if dtype in FOUR_BITS:
        bytes_ &= 0x0F
    return bytes_.view(dtype)[..., 0]


@quickly
@pytest.mark.parametrize("dtypes", [DTYPES, [bool, *NARROW]], ids=["NumPy's", "narrow"])
def test_every_field_keeps_its_dtype_shape_and_bits(dtypes):
    rng, buffer = np.random.default_rng(0), jxr.fifo(40)
    rows = [[noise(rng, dtype, (50, *shape)) for shape in SHAPES] for dtype in dtypes]
    rows = tuple(map(tuple, rows))
    state = buffer.add(buffer.init(jax.tree.map(lambda field: field[0], rows)), rows)
    assert bits(buffer.contents(state).data) == bits(jax.tree.map(lambda x: x[10:], rows))


def test_a_dtype_that_an_older_compiler_cannot_move_names_the_jax_that_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.4.33")
    with pytest.raises(ImportError, match=r"example, of dtype int4, needs jax 0\.7\.2 or later"):
        jxr.fifo(4).init(np.zeros(2, jnp.int4))


def test_adding_narrow_dtypes_converts_no_whole_array():
    buffer = jxr.uniform(2**16)
    item = tuple((np.zeros(3, dtype), np.zeros(4, dtype), np.zeros(600, dtype)) for dtype in NARROW)
    add = jax.jit(buffer.add, donate_argnums=0).lower(jax.eval_shape(buffer.init, item), item)
    assert add.compile().memory_analysis().temp_size_in_bytes < buffer.capacity


@quickly
def test_a_gradient_through_a_narrow_float_is_refused_and_not_zero():
    buffer = jxr.fifo(1)

    def loss(x, guard):
        item = guard(x.astype(jnp.bfloat16))
        return x * buffer.contents(buffer.add(buffer.init(item), item)).data[0]

    with pytest.raises(TypeError, match=r"bfloat16 field .* no gradient"):
        jax.grad(loss)(jnp.float32(3), lambda x: x)
    assert jax.grad(loss)(jnp.float32(3), jax.lax.stop_gradient) == 3


def test_a_flag_among_floats_takes_four_bytes_and_other_fields_their_own():
    def slot(example):
        # With the spare row, both capacities are whole tiles.
        return (jxr.uniform(2047).nbytes(example) - jxr.uniform(1023).nbytes(example)) / 1024 - 20

    assert slot({"obs": np.zeros(5, np.float32), "action": np.int8(0), "done": False}) == 25
    assert slot({"obs": np.zeros(5, np.uint8), "done": False, "legal": np.zeros(9, bool)}) == 15


@quickly
def test_gradients_flow_through_shared_arrays():
    buffer = jxr.prioritized(4)

    def loss(obs, reward):
        state = buffer.init({"obs": obs[0], "reward": 0.0, "done": False})
        state = buffer.add(state, {"obs": obs, "reward": reward, "done": reward > 2})
        data = buffer.sample(state, KEY, 2, replace=False).data
        return jnp.where(data["done"], 0, data["obs"].sum(axis=1) * data["reward"]).sum()

    by_obs, by_reward = jax.grad(loss, (0, 1))(jnp.array([[1.0, 4], [5, 6]]), jnp.array([2.0, 3]))
    assert (by_obs.tolist(), by_reward.tolist()) == ([[2, 2], [0, 0]], [5, 0])


def test_a_predicate_unpacks_only_the_fields_that_it_reads():
    buffer = jxr.uniform(1000)
    state = jax.eval_shape(buffer.init, {"obs": np.zeros(17), "reward": 0.0})

    def unpacks_obs(predicate):
        return "f32[1000,17]" in str(jax.make_jaxpr(lambda s: buffer.evict(s, predicate))(state))

    assert not unpacks_obs(lambda item: item["reward"] < 0)
    assert unpacks_obs(lambda item: item["obs"][0] < 0)


@quickly
def test_observations_of_several_fields_stay_together_in_a_trajectory():
    def obs(t):
        return {"place": np.float32([[t, -t]]), "speed": np.float32([t / 2]), "lit": [t % 2 == 1]}

    buffer = jxr.TrajectoryBuffer(8, num_envs=1)
    steps = [jxr.Step(obs(t), [t], [1.0], obs(t + 1), [False], [False]) for t in range(3)]
    steps = jax.tree.map(np.array, steps, is_leaf=lambda x: isinstance(x, list) and x is not steps)
    state = buffer.init(jax.tree.map(lambda field: field[0], steps[0]))
    for step in steps:
        state = buffer.add(state, step)
    data = buffer.contents(state).trim().data
    assert data.obs["place"].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert data.next_obs["speed"].tolist() == [0.5, 1, 1.5]
    assert data.next_obs["lit"].tolist() == [True, False, True]


@quickly
def test_a_predicate_sees_a_large_store_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxreplay._storage.storage._COMPILED_BLOCK_BYTES", 4000)
    buffer, rows = jxr.Bucketed(jxr.fifo(127), 2), np.arange(254 * 40).reshape(254, 40)
    state = buffer.add(buffer.init(rows[0]), rows, bucket=np.arange(254) % 2)
    kept = buffer.contents(buffer.evict(state, lambda row: row[0] % 3 > 0), bucket=1).trim().data
    assert kept.tolist() == [row for row in rows[1::2].tolist() if row[0] % 3 == 0]


@pytest.mark.parametrize("buckets", [False, True])
def test_a_predicate_that_runs_over_several_blocks_compiles_only_once(buckets, monkeypatch):
    monkeypatch.setattr(storage, "_COMPILED_BLOCK_BYTES", 40)
    buffer = jxr.Bucketed(jxr.fifo(25), 2) if buckets else jxr.fifo(25)
    where = {"bucket": 1} if buckets else {}
    state = buffer.add(buffer.init(0), np.arange(25), **where)
    buffer.evict(state, lambda item: item % 2 == 0)
    with compilations() as seen:
        state = buffer.evict(state, lambda item: item % 5 == 1)
    assert seen == []
    assert held(buffer, state, **where) == [item for item in range(25) if item % 5 != 1]
