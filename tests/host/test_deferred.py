"""Writes are deferred, and nobody can tell."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bits, compilations, counts, slow_but

import jaxreplay as jxr
from jaxreplay._backend.versions import enable_x64
from jaxreplay._host.donated import DonatedState

pytestmark = pytest.mark.usefixtures("quick_compile")

STEP = jxr.Step(0, 0, 0.0, 0, False, False)
WEIGHTED = jxr.Prioritized()
BUFFERS = {
    "prioritized": jxr.prioritized(12),
    "reservoir": jxr.reservoir(6),
    "wheel": jxr.roulette(6, temperature=0.7, unique=True),
    "trajectories": jxr.TrajectoryBuffer(24, num_envs=2, view=jxr.NStep(2), sampler=WEIGHTED),
    "sequences": jxr.SequenceBuffer(24, num_envs=2, length=2, sampler=WEIGHTED),
    "buckets": jxr.Bucketed(jxr.reservoir(4), 2),
    "groups": jxr.Grouped(jxr.prioritized(6), 2, max_open=2),
}


def random_add(name, rng, time):
    """Returns the arguments of an add of one step, of one of a few forms."""
    shape = (2,) if name in ("trajectories", "sequences") else ()
    value = time + np.zeros(shape, np.int32)
    items = value if name != "wheel" else rng.integers(12)
    if name == "trajectories":
        items = jxr.Step(value, value, value / 2, value + 1, *rng.random((2, 2)) < 0.1)
    per_row = {"mask": rng.random(shape) < 0.9}
    if name == "wheel" or time % 40 > 30:
        per_row["priority"] = 4 * rng.random(shape)
    if name in ("buckets", "groups"):
        per_row[name[:-1]] = int(rng.integers(2))
    return items, per_row


def play(name, write, storage=None):
    """Returns all that a seeded series of calls shows, where `write` wraps each write."""
    example = STEP if name == "trajectories" else 0
    replay = jxr.Stateful(BUFFERS[name], example, seed=5, storage=storage)
    where = {"bucket": 1} if name == "buckets" else {}
    rng, time, shown = np.random.default_rng(0), 0, []
    for turn in range(16):
        for _ in range(16 if turn == 0 else rng.choice([3, 4])):
            items, per_row = random_add(name, rng, time := time + 1)
            write(replay, "add", items, **per_row)
        batch = replay.sample(4, **where)
        shown.append(batch)
        for _ in range(1 + (turn % 5 == 4)):
            write(replay, "update_priorities", batch.ids, 8 * rng.random(4))
    return bits((shown, replay.contents(**where), replay.stats()))


def deferred(replay, method, *args, **options):
    getattr(replay, method)(*args, **options)


def at_once(replay, method, *args, **options):
    getattr(replay, "offer" if method == "add" else method)(*args, **options)
    len(replay)


@pytest.mark.parametrize("name", slow_but(BUFFERS, "prioritized"))
def test_the_same_calls_give_the_same_batches_whenever_the_writes_are_carried_out(name):
    expected = play(name, at_once)
    assert play(name, deferred) == expected
    assert play(name, deferred, jxr.HostStorage()) == expected


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("name", ["prioritized", "wheel"])
def test_weights_have_the_same_bits_in_the_programs_that_are_tuned_for_one_thread(name):
    assert play(name, deferred) == play(name, at_once)


def test_writes_that_cannot_be_deferred_as_on_an_accelerator_give_the_same_batches(monkeypatch):
    expected = play("prioritized", deferred)
    monkeypatch.setattr(DonatedState, "can_defer", lambda *_: False)
    assert play("prioritized", deferred) == expected


def test_the_pure_methods_give_the_same_batches_from_the_same_chain_of_keys():
    buffer = jxr.prioritized(12, max_uses=2)
    replay, state, key = jxr.Stateful(buffer, 0, seed=3), buffer.init(0), jax.random.key(3)
    for turn in range(12):
        rows = np.arange(3) + 3 * turn
        replay.add(rows, priority=rows + 1.0)
        state = buffer.add(state, rows, priority=rows + 1.0)
        key, draw_key = jax.random.split(key)
        method = ["sample", "take", "pop"][turn % 3]
        expected = getattr(buffer, method)(state, draw_key, 2)
        if method != "sample":
            state, expected = expected
        assert bits(getattr(replay, method)(2)) == bits(expected)
    assert bits(replay.state) == bits(state)


def test_of_two_updates_the_later_wins_and_the_default_priority_has_seen_both():
    replay = jxr.Stateful(jxr.prioritized(12), 0)
    ids = replay.offer(0).ids
    replay.add(1)
    replay.update_priorities(ids, 9.0)
    replay.update_priorities(ids, 2.0)
    replay.add(2)
    assert replay.contents().trim().priority.tolist() == [2, 1, 9]


def test_queued_writes_keep_the_version_and_the_alpha_of_their_time():
    replay = jxr.Stateful(jxr.prioritized(12, 1, 0), 0)
    replay.add(0, priority=4)
    replay.set_version(3)
    replay.add(1, priority=9)
    replay.buffer = jxr.prioritized(12, 0.5, 0)
    assert (replay.contents().trim().version.tolist(), replay.total_weight()) == ([0, 3], 5)


@pytest.mark.parametrize(
    ("example", "good", "bad", "message"),
    [
        (0, 1, 2**31, "does not fit int32"),
        (0, 1, 1.5, "would truncate"),
        (0, np.int64(1), np.int64(2**40), "does not fit int32"),
        (np.uint8(0), 1, -1, "does not fit uint8"),
        (False, 1, 2, "does not fit bool"),
        (0.0, 1.0, 1e39, "does not fit float32"),
        (0.0, 1, 2**64, "at most 64 bits"),
        (0.0, np.longdouble(1), np.finfo(np.longdouble).max, "does not fit float32"),
        (np.float16(0), 1.0, 1e5, "does not fit float16"),
        (np.zeros(2), np.ones(2), np.array([1, 1e39]), r"items\[1\] is 1e\+39"),
        (np.zeros(300), np.ones(300), np.full(300, 1e39), r"items\[0\] is 1e\+39"),
        (np.zeros(2), np.ones(2), np.ones(1), r"has shape \(1,\)"),
        ({"a": 0}, {"a": 1}, {"b": 1}, "is missing"),
    ],
)
def test_a_bad_item_raises_in_its_own_call_even_after_good_ones_of_its_type(
    example, good, bad, message
):
    replay = jxr.Stateful(jxr.fifo(4), example)
    replay.add(good), replay.add(good)
    with pytest.raises(ValueError, match=message):
        replay.add(bad)
    assert bits(replay.pop(2).data) == bits(
        jax.tree.map(lambda x: np.ones((2, *np.shape(x)), jnp.asarray(x).dtype), example)
    )
    assert counts(replay.stats()) == {"added": 2, "popped": 2}


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_large_integer_is_rounded_alike_in_the_first_add_and_in_later_ones(kind):
    replay = jxr.Stateful(jxr.fifo(4), 0.0)
    for _ in range(2):
        replay.add(kind(2**60 + 2**36 + 1))  # By way of a float64 it would round down.
    assert replay.pop(2).data.tolist() == [2.0**60 + 2.0**37] * 2


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_bad_priority_raises_from_the_host_and_is_counted_from_jax(bad):
    replay = jxr.Stateful(jxr.prioritized(12), 0)
    ids = replay.offer(0).ids
    for write in (lambda p: replay.add(1, priority=p), lambda p: replay.update_priorities(ids, p)):
        write(2.0), write(jnp.float32(2))
        with pytest.raises(ValueError, match="must be finite and at least 0"):
            write(bad)
        write(jnp.float32(bad))
    assert counts(replay.stats()) == {"added": 3, "refused_invalid": 1, "ignored_updates": 1}


def test_a_keyword_that_is_none_or_unknown_is_not_taken_for_another():
    replay = jxr.Stateful(jxr.fifo(12), 0)
    for _ in range(2):
        replay.add(0, priority=5, version=None)
        replay.add(0, priority=None, version=5)
        with pytest.raises(TypeError, match="colour"):
            replay.add(0, colour=None)
    stored = replay.contents().trim()
    assert (stored.priority.tolist(), stored.version.tolist()) == ([5] * 4, [0, 5] * 2)


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
def test_every_dtype_and_shape_survives_the_queue_bit_for_bit(storage):
    dtypes = ["bool", "uint8", "int16", "float16", "float32", "complex64", jnp.bfloat16]
    rng = np.random.default_rng(0)
    rows = {
        f"{np.dtype(dtype)}{shape}": rng.integers(-1, 5, (3, *shape)).astype(dtype)
        for dtype in dtypes
        for shape in [(), (3, 5), (0, 2)]
    } | {"odd": np.uint32([0x7F800001, 0x80000000, 1]).view(np.float32)}
    replay = jxr.Stateful(jxr.fifo(3), {name: x[0] for name, x in rows.items()}, storage=storage)
    for i in range(3):
        replay.add({name: np.asfortranarray(field)[i] for name, field in rows.items()})
    assert bits(replay.pop(3).data) == bits(rows)


def test_jax_arguments_may_be_donated_as_soon_as_the_call_returns():
    replay = jxr.Stateful(jxr.prioritized(12), 0)
    for turn in range(3):
        rows, priorities = jnp.full(2, turn), jnp.full(2, turn + 2.0)
        ids = replay.offer(np.full(2, 9)).ids
        replay.add(rows)
        replay.update_priorities(ids, priorities)
        for array in jax.tree.leaves((rows, priorities, ids)):
            array.delete()
    stored = replay.contents()
    assert stored.data.tolist() == [9, 9, 0, 0, 9, 9, 1, 1, 9, 9, 2, 2]
    assert stored.priority[::4].tolist() == [2, 3, 4]


def test_64_bit_arguments_do_not_wait_for_a_thread_that_has_no_such_types():
    replay = jxr.Stateful(jxr.fifo(4), 0)
    with enable_x64(True):
        replay.add(jnp.array([7, 2**40], jnp.int64))
    assert replay.pop(2).trim().data.tolist() == [7]


def test_the_queue_does_not_grow_without_reads():
    replay = jxr.Stateful(jxr.prioritized(12), 0)
    ids = replay.offer(0).ids
    for write in (lambda: replay.add(1), lambda: replay.update_priorities(ids, 1.0)):
        for _ in range(2000):
            write()
            assert len(replay._monitor.deferred._queue) <= 256


def test_a_steady_loop_makes_one_compiled_call_a_step(monkeypatch):
    replay, calls = jxr.Stateful(jxr.prioritized(12), 0), []

    def step():
        for row in range(4):
            replay.add(row)
        replay.update_priorities(replay.sample(4).ids, 2.0)

    for _ in range(3):
        step()
    donated = replay._monitor.deferred.donated
    for name in ("read", "write", "write_small"):
        usual = getattr(donated, name)
        monkeypatch.setattr(donated, name, lambda *a, f=usual, **k: calls.append(f) or f(*a, **k))
    with compilations() as compiled:
        for _ in range(10):
            step()
    assert (len(calls), compiled) == (10, [])


@pytest.mark.slow
def test_a_loop_of_varying_pattern_compiles_few_programs():
    replay, rng = jxr.Stateful(jxr.prioritized(999), 0), random.Random(0)
    replay.add(0)
    with compilations() as compiled:
        for _ in range(500):
            for _ in range(rng.choice([0, 1, 2, 3, 5, 9, 30, 300])):
                replay.add(1)
            batch = replay.sample(rng.choice([8, 24]))
            for _ in range(rng.randrange(3)):
                replay.update_priorities(batch.ids, batch.probability)
    # Five lengths of adds, two each of draws and updates, four patterns, and the keys.
    assert len(compiled) <= 5 + 2 + 2 + 4 + 1


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("method", ["sample", "take", "pop"])
def test_a_fused_call_copies_no_large_array(method, monkeypatch):
    buffer = jxr.prioritized(2**18, overflow=jxr.Reject(), max_uses=2)
    replay, calls = jxr.Stateful(buffer, np.zeros(4)), []
    donated = replay._monitor.deferred.donated
    write = donated._write_small
    monkeypatch.setattr(donated, "_write_small", lambda *a: calls.append(a) or write(*a))
    for _ in range(4):
        replay.add(np.ones((16, 4)))
        batch = getattr(replay, method)(8)
        if method == "sample":
            replay.update_priorities(batch.ids, 2.0)
    program, structures, _, *others = calls[-1]
    assert (len(program.runs), program.draw.method) == (2, method)
    compiled = write.lower(program, structures, donated._arrays, *others).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**18  # The leaves take 2**20.
