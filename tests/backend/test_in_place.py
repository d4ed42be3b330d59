"""Compiled loops do not copy the store, and `assert_in_place` notices those that do."""

import contextlib

import jax
import jax.export
import jax.extend
import jax.numpy as jnp
import pytest
from any_jax import since
from helpers import KEY, keys, slow_but
from jax._src.core import jaxprs_in_params

import jaxreplay as jxr
from jaxreplay.testing import assert_in_place

CAPACITY = 2**16
EXAMPLE = {"obs": jnp.zeros(5), "action": jnp.int32(0), "done": False}
ITEMS = {"obs": jnp.ones((8, 5)), "action": jnp.arange(8), "done": jnp.zeros(8, bool)}
MASK = jnp.arange(8) % 3 > 0
PRESETS = {
    "uniform": jxr.uniform(CAPACITY),
    "prioritized": jxr.prioritized(CAPACITY),
    "fifo": jxr.fifo(CAPACITY),
    "shuffle": jxr.shuffle(CAPACITY),
    "versioned": jxr.versioned(CAPACITY, 3),
    "top_k": jxr.top_k(CAPACITY),
    "roulette": jxr.roulette(CAPACITY),
    "softmax": jxr.roulette(CAPACITY, temperature=1.0, unique=lambda item: item["action"]),
    "reservoir": jxr.reservoir(CAPACITY),
}


def empty(buffer, *stack):
    state = jax.eval_shape(buffer.init, EXAMPLE)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*stack, *leaf.shape), leaf.dtype), state)


def scanned(step):
    def loop(state, items, mask):
        return jax.lax.scan(lambda state, key: step(state, key, items, mask), state, keys(4))

    return loop


def learn(buffer, state, key, items, mask, **where):
    state = buffer.add(state, items, mask=mask, priority=items["obs"][:, 0], key=key, **where)
    batch = buffer.sample(state, key, 16, **where)
    ready = buffer.can_sample(state, 16)
    errors = batch.data["obs"].sum(axis=1) + batch.data["action"]
    state = buffer.update_priorities(state, batch.ids, errors, mask=mask[0])
    return state, (batch, batch.importance_weights(0.4), ready)


def drain(buffer, state, key, items, mask, **where):
    state = buffer.add(state, items, mask=mask, priority=items["obs"][:, 0], key=key, **where)
    return buffer.pop(state, key, 4, partial=False, **where)


def one_at_a_time(buffer, state, key, items, mask):
    item = jax.tree.map(lambda rows: rows[0], items)
    state = buffer.add(state, item, mask=mask[0], priority=item["obs"][0])
    batch = buffer.sample(state, key, 1)
    return buffer.update_priorities(state, batch.ids, batch.data["action"]), batch


def add_twice(buffer, state, key, items, mask):
    return buffer.add(buffer.add(state, items, mask=mask), items, mask=~mask), None


def every_method(buffer, **where):
    def step(state, key, items, mask):
        state, learned = learn(buffer, state, key, items, mask, **where)
        state, popped = buffer.pop(state, key, 4, **where)
        return state, (learned, popped)

    return scanned(step)


@pytest.mark.parametrize("name", slow_but(PRESETS, "uniform", "prioritized"))
def test_add_sample_update_and_pop_leave_the_store_in_place(name):
    assert_in_place(every_method(PRESETS[name]), empty(PRESETS[name]), ITEMS, MASK)


@pytest.mark.parametrize(
    "name", slow_but(["uniform", "prioritized", "shuffle", "top_k"], "prioritized")
)
def test_the_store_stays_in_place_under_vmap_with_a_mask_for_each_instance(name):
    loop = jax.vmap(every_method(PRESETS[name]), in_axes=(0, None, 0))
    assert_in_place(loop, empty(PRESETS[name], 3), ITEMS, jnp.stack([MASK, ~MASK, MASK]))


@pytest.mark.slow
def test_the_store_stays_in_place_in_buckets():
    buffer = jxr.Bucketed(jxr.shuffle(CAPACITY), 3)
    assert_in_place(every_method(buffer, bucket=jnp.int32(1)), empty(buffer), ITEMS, MASK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step"),
    [("uniform", learn), ("prioritized", learn), ("prioritized", add_twice), ("top_k", learn)]
    + [("uniform", one_at_a_time), ("prioritized", one_at_a_time)]
    + [("fifo", drain), ("shuffle", drain)]
    + [pytest.param(name, drain, marks=pytest.mark.slow) for name in list(PRESETS)[4:]],
)
def test_no_tree_ring_or_table_is_copied(name, step):
    buffer = PRESETS[name]
    loop = jax.jit(scanned(lambda *args: step(buffer, *args)), donate_argnums=0)
    memory = loop.lower(empty(buffer), ITEMS, MASK).compile().memory_analysis()
    assert memory.temp_size_in_bytes < CAPACITY


def add_under_cond(buffer):
    def step(state, key, items, mask):
        return jax.lax.cond(mask[0], buffer.add, lambda state, _: state, state, items), None

    return scanned(step)


def test_a_cond_is_fine_alone_but_copies_under_vmap():
    buffer = PRESETS["uniform"]
    assert_in_place(add_under_cond(buffer), empty(buffer), ITEMS, MASK)
    loop = jax.vmap(add_under_cond(buffer), in_axes=(0, None, 0))
    with pytest.raises(AssertionError, match=r"(?s)store\.arrays\[1\] is copied.*mask="):
        assert_in_place(loop, empty(buffer, 2), ITEMS, jnp.stack([MASK, ~MASK]))


@pytest.mark.parametrize("name", slow_but(["prioritized", "uniform"], "uniform"))
def test_an_update_in_a_cond_under_vmap_is_caught_and_the_advice_holds(name):
    buffer = PRESETS[name]

    def update(state, key, ready=None):
        batch = buffer.sample(state, key, 16)
        return buffer.update_priorities(state, batch.ids, batch.data["obs"][:, 0], mask=ready)

    def branched(state, key):
        return jax.lax.cond(buffer.can_sample(state, 99), update, lambda s, _: s, state, key)

    def masked(state, key):
        return update(state, key, buffer.can_sample(state, 99))

    with pytest.raises(AssertionError, match=r"(?s)table\.entries is copied.*mask=ready"):
        assert_in_place(jax.vmap(branched), empty(buffer, 3), keys(3))
    assert_in_place(jax.vmap(masked), empty(buffer, 3), keys(3))


def test_a_prioritized_loop_may_learn_before_it_acts():
    buffer = PRESETS["prioritized"]

    def step(state, key, items, mask):
        batch = buffer.sample(state, key, 16)
        state = buffer.update_priorities(state, batch.ids, batch.data["obs"].sum(axis=1))
        return buffer.add(state, items, mask=mask), None

    assert_in_place(scanned(step), empty(buffer), ITEMS, MASK)


def test_a_sample_from_the_state_before_an_add_is_caught():
    buffer = PRESETS["uniform"]

    def step(state, key, items, mask):
        return buffer.add(state, items), buffer.sample(state, key, 16).data

    # From JAX 0.12.2 on, XLA orders the two itself. The temporary bytes show whether it copied.
    arguments = scanned(step), empty(buffer), ITEMS, MASK
    copied = jxr.testing.compile_report(*arguments, target=None).temporary_bytes > CAPACITY
    assert copied or jax.__version_info__ >= (0, 12, 2)
    with pytest.raises(AssertionError, match="Add first") if copied else contextlib.nullcontext():
        assert_in_place(*arguments)


def test_keeping_the_old_state_is_caught_inside_a_larger_carry():
    buffer = PRESETS["uniform"]
    carry = {"params": jnp.zeros(10 * CAPACITY), "replay": buffer.init(EXAMPLE), "key": KEY}

    def update(carry):
        return {
            **carry,
            "params": carry["params"] * 2,
            "replay": buffer.add(carry["replay"], ITEMS),
        }

    assert_in_place(update, carry)
    with pytest.raises(AssertionError, match=r'state\["replay"\].store\.arrays\[0\] is copied'):
        assert_in_place(lambda carry: (update(carry), carry["replay"]), carry)
    assert not carry["replay"].store.arrays[0].is_deleted()


def test_without_a_buffer_the_largest_array_is_watched():
    assert_in_place(lambda array: array.at[3].set(1), jnp.zeros(1000))
    with pytest.raises(AssertionError, match="state is copied"):
        assert_in_place(lambda array: jnp.roll(array, 1), jnp.zeros(1000))


@pytest.mark.parametrize("name", ["uniform", "prioritized"])
def test_the_cycle_lowers_for_accelerators_with_no_host_callback(name):
    loop = jax.jit(scanned(lambda *args: learn(PRESETS[name], *args)))
    exported = jax.export.export(loop, platforms=["cuda", "tpu"])(empty(PRESETS[name]), ITEMS, MASK)
    assert "stablehlo.scatter" in exported.mlir_module()
    assert "stablehlo.custom_call" not in exported.mlir_module().replace(
        "custom_call @cu_threefry", ""
    )


def equations(jaxpr):
    """Those of a kernel's call are those of its reference."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jaxreplay_kernel":
            specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
            yield from equations(jax.make_jaxpr(equation.params["call"].reference)(*specs).jaxpr)
            continue
        inner = list(jaxprs_in_params(equation.params))
        yield equation, bool(inner)
        for each in [] if equation.primitive.name.startswith("scatter") else inner:
            yield from equations(each)


@pytest.mark.parametrize("name", ["uniform", "prioritized"])
def test_the_cycle_has_no_loop_and_touches_large_arrays_only_by_index(name):
    buffer = PRESETS[name]
    traced = jax.make_jaxpr(lambda *args: learn(buffer, *args))(empty(buffer), KEY, ITEMS, MASK)
    steps = list(equations(traced.jaxpr))
    assert not {eq.primitive.name for eq, _ in steps} & {"scan", "while"}
    on_large_arrays = {
        eq.primitive.name
        for eq, calls in steps
        # The lines that a TPU fetches for these batches have 4,096 elements, as has the next level.
        if not calls and any(var.aval.size > 4096 for var in (*eq.invars, *eq.outvars))
    }
    assert on_large_arrays <= {"gather", "scatter", "scatter-max", "reshape"}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@since(0, 8)  # Before, the branches of other platforms are dropped only by the compiler.
def test_a_tpu_never_gets_the_leaves_reshaped(platform):
    buffer = PRESETS["prioritized"]
    export = jax.export.export(jax.jit(lambda *args: learn(buffer, *args)), platforms=[platform])
    program = export(empty(buffer), KEY, ITEMS, MASK).mlir_module()
    assert (f"tensor<{CAPACITY // 16}x16xf32>" in program) == (platform != "tpu")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@since(0, 8)
def test_an_accelerator_gets_no_barrier_or_branch_and_is_told_which_writes_are_unique(platform):
    buffer = PRESETS["uniform"]
    export = jax.export.export(jax.jit(lambda *args: drain(buffer, *args)[1]), platforms=[platform])
    add = jax.export.export(jax.jit(buffer.add), platforms=[platform])(empty(buffer), ITEMS)
    program = export(empty(buffer), KEY, ITEMS, MASK).mlir_module()
    assert "optimization_barrier" not in program
    assert "reduce_window" not in add.mlir_module()
    assert "unique_indices = true" in add.mlir_module()
    assert "unique_indices = false" not in add.mlir_module() or platform == "tpu"
