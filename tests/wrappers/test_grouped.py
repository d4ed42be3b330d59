"""`Grouped` against a dict of lists in front of the plain-Python buffer."""

import collections
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_if_on
from helpers import KEY, check_machine, counts, held, slow_but
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from laws import rows_of
from model import Model

import jaxreplay as jxr
from jaxreplay.testing import compile_report

pytestmark = pytest.mark.usefixtures("quick_compile")

row = st.tuples(
    st.sampled_from([0, 0, 1, 1, 2, 3, -(2**31)]),
    st.sampled_from([0.5, 2.0, 3.0, 7.0, math.nan]),
    st.integers(0, 4),
    st.sampled_from([True, True, True, False]),
)


class Groups(RuleBasedStateMachine):
    def __init__(self, buffer, storage):
        super().__init__()
        self.buffer, self.model = buffer, Model(buffer.buffer)
        self.real = jxr.Stateful(buffer, 0, storage=storage)
        self.open, self.rows, self.numbers = {}, collections.Counter(), itertools.count(1)

    def arrive(self, item, group, priority, version):
        """The entry that this row's group became, if it finished one and that was accepted."""
        model = self.model
        self.rows["offered"] += 1
        priority = model.largest if priority is None else priority
        if not model.is_valid(priority):
            self.rows["invalid_rows"] += 1
            return None
        model.largest = max(model.largest, priority)
        version = model.version if version is None else version
        stale = [name for name in self.open if self.is_stale(self.open[name])]
        row_is_stale = self.is_stale([(item, priority, version)])
        if group in self.open:
            in_the_way = [group] if (group in stale) != row_is_stale else []
        else:
            in_the_way = (stale or list(self.open)) * (len(self.open) == self.buffer.max_open)
        if in_the_way and row_is_stale and in_the_way[0] not in stale:
            self.rows["dropped_rows"] += 1
            return None
        self.drop(in_the_way[:1])
        self.open.setdefault(group, []).append((item, priority, version))
        if len(self.open[group]) == self.buffer.group_size:
            items, priorities, versions = zip(*self.open.pop(group), strict=True)
            return model.add(list(items), max(priorities), min(versions), lucky=False)
        return None

    def is_stale(self, rows):
        limit = self.buffer.buffer.max_staleness
        return limit is not None and min(row[2] for row in rows) < self.model.version - limit

    def drop(self, groups):
        self.rows["dropped_rows"] += sum(len(self.open.pop(group, ())) for group in groups)

    @rule(groups=st.lists(st.integers(0, 4), max_size=3))
    def drop_groups(self, groups):
        self.real.drop_groups(groups)
        self.drop(groups)

    @rule(rows=rows_of(row, 1) | rows_of(row, 11), defaults=st.booleans())
    def offer(self, rows, defaults):
        items = np.array([next(self.numbers) for _ in rows])
        group, priority, version, mask = map(np.array, zip(*rows, strict=True))
        given = {"priority": jnp.asarray(np.float32(priority)), "version": version}
        if defaults and not isinstance(self.buffer.buffer.overflow, jxr.DropLowest):
            given, priority, version = {}, [None] * len(rows), [None] * len(rows)
        receipt = self.real.offer(items, group=group, mask=mask, **given)
        arrivals = zip(mask, items, group, priority, version, strict=True)
        entries = [self.arrive(*rest) if offered else None for offered, *rest in arrivals]
        assert receipt.accepted.tolist() == [entry is not None for entry in entries]
        stored = [entry.item for entry in entries if entry in self.model.entries]
        assert self.real.get(receipt.ids).trim().data.tolist() == stored

    @rule()
    def take(self):
        drawn = self.real.take(2, by=jxr.Oldest()).trim().data.tolist()
        assert drawn == [entry.item for entry in self.model.entries[:2]]
        self.model.use(self.model.entries[:2])

    @rule(version=st.integers(0, 5))
    def set_version(self, version):
        self.real.set_version(version)
        self.model.set_version(version)

    @rule()
    def evict(self):
        self.real.evict(lambda group: group.sum() % 3 == 0)
        self.model.remove([e for e in self.model.entries if sum(e.item) % 3 == 0], "evicted")

    @rule()
    def save_and_resize(self):
        buffer = self.buffer
        state = jxr.saving.from_arrays(jxr.saving.to_arrays(buffer, self.real.state), buffer, 0)
        self.real.state = jxr.resize(buffer, state, buffer)

    @invariant()
    def holds_what_the_model_holds_and_accounts_for_every_row(self):
        stored, stats = self.real.contents().trim(), counts(self.real.stats())
        found = zip(stored.data.tolist(), stored.priority, stored.version, strict=True)
        assert list(found) == [(e.item, e.priority, e.version) for e in self.model.entries]
        waiting = collections.Counter(open_rows=sum(map(len, self.open.values())))
        assert stats | {"offered": self.rows["offered"]} == {"offered": 0} | (
            self.model.counts + self.rows + waiting
        )
        groups = sum(n for name, n in stats.items() if name.startswith(("added", "refused")))
        others = sum(n for name, n in stats.items() if name.endswith("rows"))
        assert groups * self.buffer.group_size + others == self.rows["offered"]


def grouped(preset, size, max_open, **options):
    return jxr.Grouped(preset(4, max_uses=2, **options), size, max_open=max_open)


KINDS = {
    "stale": (grouped(jxr.fifo, 3, 2, max_staleness=2), None),
    "pool on the host": (grouped(jxr.shuffle, 2, 3), jxr.HostStorage()),
    "wheel": (grouped(jxr.roulette, 2, 1), None),
    "single rows": (grouped(jxr.prioritized, 1, 1), None),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "stale"))
def test_any_sequence_of_calls_keeps_groups_whole(kind):
    check_machine(lambda: Groups(*KINDS[kind]))


@pytest.mark.slow
def test_any_sequence_of_calls_keeps_groups_whole_with_the_code_of_a_gpu():
    with as_if_on("cuda"):
        check_machine(lambda: Groups(*KINDS["stale"]))


def test_under_vmap_a_batch_equals_a_scan_over_its_rows_and_a_stack_is_saved(tmp_path):
    buffer = jxr.Grouped(jxr.uniform(30), 3, max_open=4)
    items, groups = jnp.arange(80), jax.random.randint(KEY, (2, 80), 0, 6)

    def one_by_one(group):
        def add(state, row):
            return buffer.add(state, row[0], group=row[1]), None

        return jax.lax.scan(add, buffer.init(0), (items, group))[0]

    def seen(states):
        both = jax.vmap(lambda state: (buffer.contents(state), buffer.stats(state)))(states)
        return jax.tree.map(lambda field: field.tolist(), jax.tree.leaves(both))

    at_once = jax.vmap(lambda group: buffer.add(buffer.init(0), items, group=group))(groups)
    jxr.save(tmp_path, buffer, at_once)
    assert seen(jxr.load(tmp_path, buffer, 0)) == seen(jax.vmap(one_by_one)(groups))
    total = jxr.saving.summary(tmp_path)["buffers"][0]["counts"]
    assert 3 * total["added"] + total["open_rows"] + total["dropped_rows"] == 160
    assert min(total["added"], total["open_rows"], total["dropped_rows"]) > 0


def test_a_limit_counts_groups_and_holds_only_the_row_that_would_finish_one(tmp_path):
    def make():
        buffer = jxr.Grouped(jxr.fifo(2, overflow=jxr.Reject()), 2, max_open=4)
        return jxr.Stateful(buffer, 0, limit=jxr.RateLimit(1, slack=1), storage=jxr.HostStorage())

    replay, loaded = make(), make()
    for item in range(5):
        replay.add(item, group=item // 2, timeout=0)
    replay.save(tmp_path), loaded.load(tmp_path)
    with pytest.raises(TimeoutError):
        loaded.add(5, group=2, timeout=0)
    assert loaded.pop(1).data.tolist() == [[0, 1]]
    loaded.add(5, group=2, timeout=0)
    assert held(loaded.buffer, loaded.state) == [[2, 3], [4, 5]]


def test_stale_rows_never_cost_fresh_ones():
    replay = jxr.Stateful(jxr.Grouped(jxr.fifo(8, max_staleness=1), 2, max_open=2), 0)
    replay.add([1, 2], group=[7, 8], version=[9, 0])
    replay.set_version(9)
    replay.add(3, group=9)  # It takes the seat of the stale group 8, and not of the older 7.
    replay.add([4, 5], group=[7, 5], version=0)  # Each would spoil or unseat a fresh group.
    replay.add([6, 7], group=[7, 9])
    replay.add(8, group=7, version=0)
    replay.add([9, 10], group=7)
    assert replay.contents().trim().data.tolist() == [[1, 6], [3, 7], [9, 10]]
    assert counts(replay.stats()) == {"added": 3, "dropped_rows": 4}


def test_a_row_that_only_replaces_a_stale_group_waits_for_no_room():
    queue = jxr.fifo(1, overflow=jxr.Reject(), max_staleness=0)
    replay = jxr.Stateful(jxr.Grouped(queue, 2, max_open=2), 0)
    replay.set_version(1)
    replay.add([1, 2, 3], group=[0, 0, 1], version=[1, 1, 0])
    replay.add(4, group=1, timeout=0)
    with pytest.raises(TimeoutError):
        replay.add(5, group=1, timeout=0)


def test_drop_groups_is_pure_and_takes_traced_ids():
    buffer = jxr.Grouped(jxr.fifo(4), 3, max_open=3)
    state = buffer.add(buffer.init(0), jnp.arange(3), group=[0, 0, 5])
    dropped = jax.jit(jax.vmap(buffer.drop_groups, (None, 0)))(state, jnp.array([0, 5, 6]))
    assert np.asarray(jax.vmap(buffer.stats)(dropped).dropped_rows).tolist() == [2, 1, 0]
    assert buffer.stats(state).open_rows == 3


@pytest.mark.optimized
def test_an_add_takes_memory_for_its_own_rows_and_not_for_a_group_each():
    buffer, rows = jxr.Grouped(jxr.fifo(16), 64, max_open=256), np.zeros((256, 1024), np.float32)

    def add(state, rows, group):
        return buffer.add(state, rows, group=group), None

    state = jax.eval_shape(buffer.init, rows[0])
    report = compile_report(add, state, rows, np.zeros(256, np.int32), target=None)
    assert report.copies == {}
    assert report.temporary_bytes < 4 * rows.nbytes


def test_an_add_that_finishes_a_group_with_every_row_keeps_them_all_with_their_gradients():
    buffer, groups = jxr.Grouped(jxr.fifo(8), 3, max_open=7), np.arange(7)

    def stored(rows):
        state = buffer.add(buffer.init(0.0), rows[:14], group=np.tile(groups, 2))
        state, receipt = buffer.offer(state, rows[14:], group=groups)
        return buffer.get(state, receipt.ids).data

    rows = jnp.arange(21.0)
    assert stored(rows).tolist() == rows.reshape(3, 7).T.tolist()
    assert jax.grad(lambda rows: (stored(rows) ** 2).sum())(rows).tolist() == (2 * rows).tolist()


BUFFER = jxr.Grouped(jxr.fifo(4), 2, max_open=3)
MISTAKES = {
    "group has dtype float64": lambda state: BUFFER.add(state, 1, group=0.5),
    "must be one id or a list of ids": lambda state: BUFFER.drop_groups(state, [[1]]),
    "group is 4294967296": lambda state: BUFFER.add(state, 1, group=2**32),
    r"group has shape \(3,\)": lambda state: BUFFER.add(state, [1, 2], group=[1, 2, 3]),
    "group_size=2 and max_open=3": jxr.Grouped(jxr.fifo(4), 3, max_open=3).size,
    "the same buckets, groups": lambda state: jxr.resize(BUFFER, state, jxr.fifo(4)),
    "max_open must be at least 1": lambda _: jxr.Grouped(jxr.fifo(4), 2, max_open=0),
    "buffer must be": lambda _: jxr.Grouped(jxr.TrajectoryBuffer(4), 2, max_open=1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_misused_grouped_names_the_mistake(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](BUFFER.init(0))


@pytest.mark.parametrize("mask", [[True, False], np.array([True, False]), True])
def test_a_mask_is_not_taken_for_the_ids_of_groups_to_drop(mask):
    grouped = jxr.Grouped(jxr.fifo(4), group_size=2, max_open=2)
    with pytest.raises(ValueError, match="group is a mask"):
        grouped.drop_groups(grouped.init(0), mask)
