"""Laws 8 and 9: bad input gets an error that names the cause, or is counted."""

import dataclasses
import re
from typing import NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, held

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

EXAMPLE = {"obs": np.zeros(3, np.float32), "action": np.uint8(0), "done": False}
GOOD = {"obs": np.ones((2, 3)), "action": [1, 2], "done": [True, False]}


def raises(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.ones((2, 5))}, "stores (3,) for each item. Pass (3,) or (batch, 3)."),
        ({"obs": np.ones((4, 2, 3))}, 'items["obs"] has shape (4, 2, 3)'),
        ({"obs": 1.0}, 'items["obs"] has shape ()'),
        ({"obs": np.ones(3)}, 'items["obs"] has shape (3,), which is one item'),
        ({"done": [True]}, 'items["done"] has shape (1,), which is a batch of 1'),
        ({"obs": [[1, 2, 3], [1]]}, 'items["obs"] is not an array of one shape'),
        ({"obs": np.full((2, 3), 1e39)}, 'items["obs"][0, 0] is 1e+39, which does not fit float32'),
        ({"obs": np.ones((2, 3), complex)}, 'items["obs"] has dtype complex128'),
        ({"action": [1.0, 2.0]}, 'items["action"] has dtype float64, but is stored as uint8'),
        ({"action": jnp.ones(2)}, 'items["action"] has dtype float32, but is stored as uint8'),
        ({"action": [1, 256]}, 'items["action"][1] is 256, which does not fit uint8'),
        ({"action": np.int8([1, -1])}, 'items["action"][1] is -1, which does not fit uint8'),
        ({"action": [1, 2**70]}, 'items["action"] is [1, 1180591620717411303424]'),
        ({"action": ["left", "right"]}, "but must be numbers"),
        ({"action": None}, 'items["action"] is missing'),
        ({"done": [0, 2]}, 'items["done"][1] is 2, which does not fit bool'),
        ({"reward": [0.0, 0.0]}, 'items["reward"] is not a field of this buffer'),
    ],
)
def test_a_bad_field_is_named(change, message):
    buffer = jxr.uniform(4)
    with raises(message):
        buffer.add(buffer.init(EXAMPLE), GOOD | change)


def test_a_missing_field_or_a_list_of_items_is_explained():
    buffer = jxr.uniform(4)
    state = buffer.init(EXAMPLE)
    with raises('items["done"] is missing'):
        buffer.add(state, {"obs": np.ones(3), "action": 0})
    with raises("A batch has that structure too, with rows in each field"):
        buffer.add(state, [EXAMPLE, EXAMPLE])


def test_python_scalars_lists_and_float64_are_accepted():
    buffer = jxr.uniform(4)
    state = buffer.add(buffer.init(EXAMPLE), GOOD)
    state = buffer.add(state, {"obs": [1, 2.5, np.inf], "action": 255, "done": 1})
    data = buffer.contents(state).trim().data
    assert (data["obs"].dtype, data["obs"][2].tolist()) == (np.float32, [1, 2.5, np.inf])
    assert (data["action"].tolist(), data["done"].tolist()) == ([1, 2, 255], [True, False, True])


def test_a_jax_value_that_would_wrap_is_refused_and_counted():
    buffer = jxr.uniform(4)
    items = (jnp.array([255, 256, -1, 3]), jnp.array([1.0, 1.0, 1.0, 1e6]))
    state = jax.jit(buffer.add)(buffer.init((np.uint8(0), np.float16(0))), items)
    assert buffer.contents(state).trim().data[0].tolist() == [255]
    assert int(buffer.stats(state).refused_invalid) == 3


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -1.0])
def test_a_bad_priority_raises_from_the_host_unless_it_is_masked(bad):
    buffer = jxr.prioritized(4)
    state, receipt = buffer.offer(buffer.init(0), np.arange(2))
    with raises(f"priority[1] is {bad}"):
        buffer.add(state, np.arange(2), priority=[1.0, bad])
    with raises(f"priorities is {bad}"):
        buffer.update_priorities(state, receipt.ids, bad)
    state = buffer.add(state, [2, 3], priority=[1.0, bad], mask=jnp.array([True, False]))
    assert held(buffer, state) == [0, 1, 2]


def test_the_largest_weights_do_not_overflow_and_larger_ones_are_counted():
    buffer = jxr.prioritized(100, alpha=1)
    limit = np.finfo(np.float32).max / 200
    state = filled(buffer, range(100), priority=limit * 0.999)
    state = buffer.add(state, -1, priority=limit * 1.001)
    np.testing.assert_allclose(buffer.sample(state, KEY, 8).probability, 0.01, rtol=1e-5)
    assert int(buffer.stats(state).refused_invalid) == 1


def test_weights_from_a_users_function_cannot_poison_a_draw():
    weights = jnp.array([jnp.nan, jnp.inf, -1, 3e38, 3e38, 3e38])
    buffer = jxr.Buffer(6, sampler=jxr.Weighted(lambda priority, *_: weights[priority.astype(int)]))
    batch = buffer.sample(filled(buffer, range(6), priority=np.arange(6)), KEY, 100)
    assert set(batch.data.tolist()) == {3, 4, 5}
    np.testing.assert_allclose(batch.probability, 1 / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jxr.uniform(0), "capacity must be at least 1, but is 0"),
        (lambda: jxr.uniform(1e5), "capacity must be an integer, but is 100000.0"),
        (lambda: jxr.uniform(2**31), "capacity must be at most"),
        (lambda: jxr.prioritized(4, alpha=-1), "alpha must be a finite number, at least 0"),
        (lambda: jxr.prioritized(4, epsilon=np.nan), "epsilon must be a finite number"),
        (lambda: jxr.roulette(4, temperature=0), "temperature must be a finite number, above 0"),
        (lambda: jxr.versioned(4, -1), "max_staleness must be"),
        (lambda: jxr.versioned(4, 1.5), "max_staleness has dtype float64"),
        (lambda: jxr.Buffer(4, sampler=jxr.Uniform), "sampler must be a part such as"),
        (lambda: jxr.Buffer(4, overflow=jxr.Oldest()), "overflow must be a part such as"),
        (lambda: jxr.Buffer(4, unique="obs"), "unique must be True, False or a function"),
        (lambda: jxr.reservoir(4, unique=True), "which unique would undo"),
        (lambda: jxr.reservoir(4, max_staleness=0), "which max_staleness would undo"),
        (lambda: jxr.Weighted(3), "fn must be a function"),
        (lambda: jxr.Bucketed(jxr.fifo(4), 0), "num_buckets must be at least 1"),
        (lambda: jxr.uniform(4).init({}), "example must hold at least one array"),
        (lambda: jxr.uniform(4).init({"name": "a"}), "example[\"name\"] is 'a'"),
        (lambda: jxr.uniform(4).init({"key": KEY}), "Store jax.random.key_data(key)"),
        (lambda: filled(jxr.top_k(4), [1]), "DropLowest() goes by each item's score"),
        (lambda: filled(jxr.Buffer(4, sampler=jxr.Highest()), [1]), "add needs priority="),
        (lambda: filled(jxr.reservoir(4), [1]), "Reservoir is random, so key must be"),
    ],
)
def test_settings_that_make_no_sense_are_refused(call, message):
    with raises(message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, s, ids: b.add(s, [1, 2], mask=[1, 0]), "mask must be boolean"),
        (lambda b, s, ids: b.add(s, [1, 2], mask=[True]), "mask has shape (1,), but must be"),
        (lambda b, s, ids: b.add(s, 1, version=2**31), "version is 2147483648"),
        (lambda b, s, ids: b.add((s, ids), 1), "whose first element is the state"),
        (lambda b, s, ids: b.sample(s, None, 2), "Uniform is random, so key must be"),
        (lambda b, s, ids: b.sample(s, KEY, 0), "n must be at least 1"),
        (lambda b, s, ids: jax.jit(b.sample)(s, KEY, 2), "make the argument static"),
        (lambda b, s, ids: b.sample(s, KEY, 2, by="new"), "by must be a part"),
        (lambda b, s, ids: b.sample(s, KEY, 2, by=jxr.Weighted(lambda *_: 1.0)), "one weight for"),
        (lambda b, s, ids: b.update_priorities(s, ids, np.ones((2, 1))), "priorities has shape"),
        (lambda b, s, ids: b.get(s, np.arange(2)), "ids must be the ids of a batch"),
        (lambda b, s, ids: b.evict(s, lambda item: item), "must return one bool for an item"),
        (lambda b, s, ids: b.find(s, 1), "find needs a buffer made with unique"),
        (lambda b, s, ids: b.size(jax.tree.map(lambda x: x[None], s)), "Use jax.vmap"),
        (lambda b, s, ids: jxr.uniform(5).size(s), "buffer of capacity 4 that differs"),
        (lambda b, s, ids: jxr.prioritized(4).sample(s, KEY, 1), "differs in capacity or parts"),
        (lambda b, s, ids: jax.jit(lambda s: b.contents(s).trim())(s), "needs concrete values"),
    ],
)
def test_a_misused_method_says_what_to_do(call, message):
    buffer = jxr.uniform(4)
    state, receipt = buffer.offer(buffer.init(0), np.arange(2))
    with raises(message):
        call(buffer, state, receipt.ids)


class Named(NamedTuple):
    obs: jax.Array
    reward: float = 0.5


@chex.dataclass(frozen=True)
class Chex:
    obs: jax.Array
    reward: float = 0.5


@flax.struct.dataclass
class Struct:
    obs: jax.Array
    reward: float = 0.5


@pytest.mark.parametrize("record", [Named, Chex, Struct])
def test_any_record_type_is_an_item_and_its_fields_are_named(record):
    buffer = jxr.uniform(2)
    state = buffer.init(record(obs=jax.ShapeDtypeStruct((2,), jnp.bfloat16)))
    data = buffer.sample(buffer.add(state, record(obs=np.array([1, 2.5]))), KEY, 1).data
    assert isinstance(data, record)
    assert (data.obs.dtype, data.obs.tolist(), data.reward) == (jnp.bfloat16, [[1, 2.5]], 0.5)
    with raises("items.obs has shape (3,)"):
        buffer.add(state, record(obs=np.ones(3)))


def test_a_buffer_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        jxr.uniform(4).capacity = 5
