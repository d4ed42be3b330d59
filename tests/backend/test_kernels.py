"""The C++ kernels give the bits of the JAX code, and stay within their arrays whatever they get."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import FOUR_BITS
from devices import kernels_in, needs_kernels, without_kernels
from helpers import KEY, bits, keys, slow_but

import jaxreplay as jxr
from jaxreplay._backend import library
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.versions import enable_x64
from jaxreplay._base import random, stats

pytestmark = [needs_kernels, pytest.mark.usefixtures("quick_compile")]

ROWS, ENVS, ROUNDS = 24, 4, 60
DRAWN = 8 * 3 + 5  # Groups of eight take the vector code, and the rest the portable code.
SMALL = {"obs": np.zeros(5, np.float32), "action": np.int32(0), "done": False}
ODD = {
    "bytes": np.zeros(9, np.uint8),
    "frame": np.zeros((20, 30), np.uint8),
    "long": np.zeros(600, np.float32),
    "half": np.zeros(3, np.float16),
    "brain": np.zeros(2, jnp.bfloat16),
    "wave": np.zeros(3, np.complex64),
    "phase": np.complex64(0),
    "flags": np.zeros(3, bool),
    "nothing": np.zeros((0, 2), np.float32),
} | {f"narrow {i}": np.zeros(2, dtype) for i, dtype in enumerate(FOUR_BITS[:1])}
STEP = jxr.Step(SMALL["obs"], 0, 0.0, SMALL["obs"], False, False)
WEIGHTED = {"sampler": jxr.Prioritized()}
CASES = {
    "prioritized": (jxr.prioritized(300), SMALL),
    "smaller than a batch": (jxr.prioritized(5, alpha=1, epsilon=0), ODD),
    "tiled": (jxr.prioritized(70_001), SMALL),
    "tiled, odd fields": (jxr.uniform(1500), ODD),
    "queue": (jxr.fifo(50, max_uses=2), SMALL),
    "rejecting": (jxr.roulette(257, overflow=jxr.Reject(), max_staleness=9), SMALL),
    "lowest": (jxr.roulette(40), SMALL),
    "softmax": (jxr.roulette(40, temperature=2.0, unique=True), SMALL),
    "reservoir": (jxr.reservoir(40), SMALL),
    "trajectories": (jxr.TrajectoryBuffer(400, num_envs=ENVS, view=jxr.NStep(3), **WEIGHTED), STEP),
    "sequences": (jxr.SequenceBuffer(400, length=3, num_envs=ENVS, **WEIGHTED), SMALL),
}
PRIORITIES = np.float32([0, -0.0, 1e-40, 1e-30, 1, 1, 1e30, 3e38, np.inf, np.nan, -1])


def noise(rng, shape, dtype):
    """Any bits at all, so NaNs too."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b" or dtype in FOUR_BITS:
        return rng.integers(0, 2, shape).astype(dtype)
    return rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype).reshape(shape)


def priorities(rng, shape):
    usual = np.exp(rng.normal(0, 3, shape), dtype=np.float32)
    return np.where(rng.random(shape) < 0.2, rng.choice(PRIORITIES, shape), usual)


def random_round(rng, buffer, example):
    lead = (ROWS,) if isinstance(buffer, jxr.Buffer) else (ROWS // ENVS, ENVS)
    fields = jax.tree.map(jnp.asarray, example)
    return {
        "key": jax.random.key(rng.integers(2**31)),
        "items": jax.tree.map(lambda x: noise(rng, (*lead, *x.shape), x.dtype), fields),
        "mask": rng.random(lead) < rng.choice([0, 0.5, 1]),
        "priority": priorities(rng, lead),
        "version": rng.integers(-20, 20, lead, np.int32),
        "errors": priorities(rng, 2 * DRAWN),
        "update": rng.random(2 * DRAWN) < 0.8,
        "remove": rng.random() < 0.2,
    }


def one_round(buffer, state, older_ids, given):
    """Adds, samples, updates new ids and old ones, and at times makes holes."""
    key, per_row = given["key"], {name: given[name] for name in ("mask", "priority", "version")}
    state, receipt = buffer.offer(state, given["items"], key=key, **per_row)
    batch = buffer.sample(state, key, DRAWN)
    ids = jax.tree.map(lambda *both: jnp.concatenate(both), batch.ids, older_ids)
    state = buffer.update_priorities(state, ids, given["errors"], mask=given["update"])
    taken = None
    if isinstance(buffer, jxr.Buffer):
        state, taken = (buffer.take if buffer.max_uses else buffer.pop)(state, key, 2)
        state = buffer.evict(state, batch.ids[:2], mask=given["remove"])
    if isinstance(buffer, jxr.TrajectoryBuffer):
        taken = buffer.steps_left(state, ids), buffer.shift(state, ids, 1)
    return state, batch.ids, (receipt, batch, taken, buffer.get(state, older_ids))


def start(buffer, example):
    """An empty state whose counts are about to pass 2^32, and null ids."""
    state = buffer.init(example)
    counts = stats.increment(state.index.table.counts, added=np.uint32(2**32 - 100))
    table = dataclasses.replace(state.index.table, counts=counts)
    serial = stats.Count(*np.zeros((2, DRAWN), np.uint32))
    null = jxr.Ids(np.zeros(DRAWN, np.int32), serial)
    return dataclasses.replace(state, index=state.index.replace(table=table)), null


def both_ways(fn, *arguments):
    """Returns the function compiled with the kernels, and without."""
    native = jax.jit(lambda *given: fn(*given)).lower(*arguments)
    with without_kernels():
        plain = jax.jit(lambda *given: fn(*given)).lower(*arguments)
    assert kernels_in(native)
    assert not kernels_in(plain)
    return native.compile(), plain.compile()


def assert_same_both_ways(fn, *arguments):
    native, plain = both_ways(fn, *arguments)
    assert bits(native(*arguments)) == bits(plain(*arguments))


def assert_same_in_every_round(buffer, example):
    rng, (state, ids) = np.random.default_rng(0), start(buffer, example)
    step = functools.partial(one_round, buffer)
    native, plain = both_ways(step, state, ids, random_round(rng, buffer, example))
    valid = 0
    for _ in range(ROUNDS):
        arguments = state, ids, random_round(rng, buffer, example)
        state, ids, shown = native(*arguments)
        assert bits((state, ids, shown)) == bits(plain(*arguments))
        valid += shown[1].valid.sum()
    assert valid > ROUNDS * DRAWN / 2


@pytest.mark.parametrize("name", slow_but(CASES, "prioritized", "smaller than a batch"))
def test_states_and_batches_have_the_bits_of_the_jax_code(name):
    assert_same_in_every_round(*CASES[name])


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", ["tiled", "trajectories"])
def test_the_bits_are_the_same_under_all_of_the_compilers_optimizations(name):
    assert_same_in_every_round(*CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prioritized", "sequences"])
def test_the_bits_are_the_same_in_64_bit_mode(name):
    buffer, example = CASES[name]
    with enable_x64(True):
        assert_same_in_every_round(buffer, example | {"wide": np.zeros(3), "big": np.int64(0)})


def test_the_usual_cycle_calls_every_kernel():
    buffer, example = CASES["prioritized"]
    given = random_round(np.random.default_rng(0), buffer, example)
    program = jax.jit(functools.partial(one_round, buffer)).lower(*start(buffer, example), given)
    unused = set() if jax.config.jax_threefry_partitionable else {"random_bits"}
    assert kernels_in(program) == set(library.KERNELS) - unused - {"steps_left"}


def test_the_ends_of_long_episodes_are_those_that_the_jax_code_finds():
    buffer, rng = jxr.TrajectoryBuffer(30_000, num_envs=3), np.random.default_rng(0)
    obs = np.tile(np.arange(15_000, dtype=np.int32)[:, None], 3)
    ends = rng.random(obs.shape) < [[0.5, 0.01, 0.0002]]
    state, receipt = buffer.offer(
        buffer.init(jxr.Step(0, 0, 0, 0, False, False)),
        jxr.Step(obs, obs, obs, obs + 1, ends, obs < 0),
    )
    assert "steps_left" in kernels_in(jax.jit(buffer.steps_left).lower(state, receipt.ids))
    assert_same_both_ways(buffer.steps_left, state, receipt.ids)


def test_a_batch_that_is_shared_among_threads_has_the_same_bits():
    buffer, rng = jxr.prioritized(5000), np.random.default_rng(0)

    def draw(items, priority):
        return buffer.sample(buffer.add(buffer.init(0), items, priority=priority), KEY, 50_003)

    assert_same_both_ways(draw, np.arange(5000, dtype=np.int32), priorities(rng, 5000))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_salts_are_the_bits_that_jax_draws(impl):
    typed = jax.random.split(jax.random.key(7, impl=impl), 50)
    for given in [typed] + [jax.random.key_data(typed)] * (impl == "threefry2x32"):
        ours = jax.jit(jax.vmap(lambda key: random.salts(key, 8)))(given)
        theirs = jax.vmap(lambda key: jax.random.bits(key, (2, 8, 1), jnp.uint32))(given)
        assert bits(ours) == bits(theirs)


@pytest.mark.parametrize(
    "name", slow_but([name for name in CASES if name != "softmax"], "prioritized")
)
def test_a_damaged_state_or_id_reaches_no_other_instance(name):
    """An instance's neighbours lie right beside it. `make test-sanitized` sees any other stray."""
    (buffer, example), rng = CASES[name], np.random.default_rng(0)

    def step(state, ids, given):
        state = buffer.add(state, given["items"], priority=given["priority"], key=given["key"])
        batch = buffer.sample(state, given["key"], DRAWN)
        for each in (batch.ids, ids):
            state = buffer.update_priorities(state, each, given["errors"][:DRAWN])
        left = buffer.steps_left(state, batch.ids) if name == "trajectories" else None
        return state, batch, buffer.get(state, ids), left

    def damaged(leaf):
        """The middle instance gets noise, or numbers at the edges of the arrays."""
        leaf, kind = np.array(leaf), rng.integers(3)
        if kind == 0:
            leaf[1] = noise(rng, leaf.shape[1:], leaf.dtype)
        elif kind == 1 and leaf.dtype == np.int32:
            size = buffer.capacity
            leaf[1] = rng.choice(
                [-(2**31), -1, size - 1, size, size + 1, 2**31 - 1], leaf.shape[1:]
            )
        return leaf

    def outer(tree):
        return bits(jax.tree.map(lambda leaf: np.asarray(leaf)[::2], tree))

    mapped = jax.jit(jax.vmap(step, (0, 0, None)))
    state, ids = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), start(buffer, example))
    for _ in range(ROUNDS):
        given = random_round(rng, buffer, example)
        results = mapped(state, ids, given)
        assert outer(mapped(*jax.tree.map(damaged, (state, ids)), given)) == outer(results)
        state, ids = results[0], results[1].ids


@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "problem"),
    [
        ("gather", [5, 4, 0, 4], np.int32, "an array is too small"),
        ("gather", [4, 4, 1, 4], np.int32, "a part lies outside its row"),
        ("gather", [-4, 4, 0, 4], np.int32, "a size is out of range"),
        ("gather", [4, 4], np.int32, "a size is missing"),
        ("gather", [4, 4, 0, 4], np.int16, "an array has the wrong dtype"),
        ("scatter", [4, 4, 4], np.int32, "XLA did not alias an updated array"),
        ("steps_left", [2, 3], np.int32, "an array is too small"),
        ("descend", [9], np.int32, "too few or too many levels"),
    ],
)
def test_a_call_with_wrong_sizes_raises(name, sizes, dtype, problem):
    def call(*inputs):
        return run_kernel(name, None, sizes=sizes, inputs=inputs, results=[array_spec((4,), "i4")])

    with pytest.raises(Exception, match=f"In a kernel of jaxreplay, .*{problem}"):
        jax.block_until_ready(jax.jit(call)(np.arange(4, dtype=np.int32), np.zeros(4, dtype)))


@pytest.mark.parametrize("outer", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("inner", [(0, None), (None, 0)])
def test_nested_vmaps_give_each_instance_its_own_parts(outer, inner):
    tree, rng = jxr.SegmentTree(20), np.random.default_rng(0)

    def shape(argument):
        return tuple(n for n, axes in ((2, outer), (3, inner)) if axes[argument] is not None)

    def step(state, key):
        drawn = tree.sample(state, key, 4)
        return tree.set(state, drawn.indices, drawn.probability), drawn

    def filled(weights):
        return tree.set(tree.init(), jnp.arange(20), weights)

    for _ in shape(0):
        filled = jax.vmap(filled)
    states = filled(rng.random((*shape(0), 20), np.float32))
    each_key = keys(6)[: np.prod(shape(1), dtype=int)].reshape(shape(1))
    program = jax.jit(jax.vmap(jax.vmap(step, inner), outer))
    assert {"descend", "set_leaves"} <= kernels_in(program.lower(states, each_key))
    results = program(states, each_key)

    def own(tree, argument, i, j):
        at = tuple(n for n, axes in ((i, outer), (j, inner)) if axes[argument] is not None)
        return jax.tree.map(lambda leaf: leaf[at], tree)

    for at in np.ndindex(2, 3):
        alone = step(own(states, 0, *at), own(each_key, 1, *at))
        assert bits(jax.tree.map(lambda leaf, at=at: leaf[at], results)) == bits(alone)
