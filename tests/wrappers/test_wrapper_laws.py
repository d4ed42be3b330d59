"""`Sharded` and `Mixed` against two plain-Python models, one for each shard or source."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check_machine, counts, slow_but
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from laws import priorities, rows_of, versions
from model import Model

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

HALF, DRAWN = 6, 8
flags, earlier = rows_of(st.booleans(), DRAWN), st.integers(0, 3)


def evict_thirds(buffer, state):
    return buffer.evict(state, lambda item: item % 3 == 0)


class Pair(RuleBasedStateMachine):
    """Every item is another number, so a row's data says which entry it is."""

    def __init__(self, buffer, members, state, example):
        super().__init__()
        self.buffer, self.state, self.example = buffer, state, example
        self.models = list(map(Model, members))
        self.numbers, self.entries, self.draws = itertools.count(1), {0: None}, []

    @rule(
        rows=rows_of(st.tuples(priorities, versions, st.booleans()), 2 * HALF),
        default=st.booleans(),
    )
    def add(self, rows, default):
        items = np.array([next(self.numbers) for _ in rows])
        priority, version, mask = map(np.array, zip(*rows, strict=True))
        given = {} if default else {"priority": np.float32(priority), "version": np.int32(version)}
        self.add_halves(items, mask=mask, **given)
        for i in np.flatnonzero(mask):
            values = (self.default_priority(), None) if default else rows[i][:2]
            self.entries[items[i]] = self.models[i // HALF].add(items[i], *values, lucky=False)

    @rule()
    def sample(self):
        self.check_draw(self.buffer.sample(self.state, self.key(), DRAWN), self.shares())

    @precondition(lambda self: self.draws)
    @rule(back=earlier, values=rows_of(priorities, DRAWN), mask=flags)
    def update_late(self, back, values, mask):
        ids, entries = self.pick(back)
        given = jnp.asarray(np.float32(values))
        self.state = self.buffer.update_priorities(self.state, ids, given, mask=np.array(mask))
        for model in self.models:
            model.update(itertools.compress(zip(entries, values, strict=True), mask))

    @precondition(lambda self: self.draws)
    @rule(back=earlier, mask=flags)
    def write_back_late(self, back, mask):
        ids, entries = self.pick(back)
        items = np.array([next(self.numbers) for _ in entries])
        self.state = self.buffer.update_items(self.state, ids, items, mask=np.array(mask))
        for entry, item in itertools.compress(zip(entries, items, strict=True), mask):
            if any(entry in model.entries for model in self.models):
                self.entries[item] = self.entries.pop(entry.item)
                entry.item = item

    @rule()
    def save_and_load(self):
        arrays = jxr.saving.to_arrays(self.buffer, self.state)
        self.state = jxr.saving.from_arrays(arrays, self.buffer, self.example)

    @invariant()
    def holds_what_the_models_hold(self):
        assert list(map(self.entries_of, self.contents())) == [
            model.entries + [None] * (model.buffer.capacity - len(model.entries))
            for model in self.models
        ]
        size = sum(len(model.entries) for model in self.models)
        assert self.buffer.size(self.state) == size
        assert self.buffer.can_sample(self.state, 2) == (size >= 2 and any(self.chances()))
        self.check_counts()

    def key(self):
        return np.array([0, next(self.numbers)], np.uint32)

    def pick(self, back):
        return self.draws[-1 - back % len(self.draws)]

    def chances(self):
        return [model.probabilities(model.buffer.sampler) for model in self.models]

    def entries_of(self, batch):
        batch = jax.device_get(batch)
        entries = [self.entries[item] for item in batch.data]
        rows = zip(batch.valid, batch.priority, batch.version, strict=True)
        assert list(rows) == [(True, e.priority, e.version) if e else (0, 0, 0) for e in entries]
        return entries

    def check_draw(self, batch, shares):
        entries, pairs = self.entries_of(batch), zip(shares, self.chances(), strict=True)
        chance = {entry: share * p for share, own in pairs for entry, p in own.items()}
        assert sum(entry in chance for entry in entries) == round(DRAWN * sum(chance.values()))
        expected = [chance[entry] if entry else 0 for entry in entries]
        np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)
        self.draws.append((batch.ids, entries))


class Shards(Pair):
    def __init__(self, member):
        buffer = jxr.Sharded(member, jax.make_mesh((2,), ("data",)), "data")
        super().__init__(buffer, [member] * 2, buffer.init(0), 0)

    def add_halves(self, items, **per_row):
        self.state = self.buffer.add(self.state, items, **jax.device_put(per_row))

    def default_priority(self):
        return max(model.largest for model in self.models)

    def shares(self):
        totals = [sum(model.weights(model.buffer.sampler).values()) for model in self.models]
        return [total / (sum(totals) or 1) for total in totals]

    def contents(self):
        batch, n = jax.device_get(self.buffer.contents(self.state)), self.buffer.buffer.capacity
        return [jax.tree.map(lambda rows, i=i: rows[i : i + n], batch) for i in (0, n)]

    def check_counts(self):
        assert (
            counts(self.buffer.stats(self.state)) == self.models[0].counts + self.models[1].counts
        )

    @rule()
    def sample_locally(self):
        self.check_draw(self.buffer.sample(self.state, self.key(), DRAWN, local=True), [0.5, 0.5])

    @precondition(lambda self: self.draws)
    @rule(back=earlier)
    def get(self, back):
        (ids, entries), stored = self.pick(back), self.models[0].entries + self.models[1].entries
        found = self.entries_of(self.buffer.get(self.state, ids))
        assert found == [entry if entry in stored else None for entry in entries]

    @precondition(lambda self: self.draws)
    @rule(back=earlier, mask=flags)
    def evict_ids(self, back, mask):
        ids, entries = self.pick(back)
        self.state = self.buffer.evict(self.state, ids, mask=np.array(mask))
        for model in self.models:
            model.remove(list(itertools.compress(entries, mask)), "evicted")

    @rule(evict=st.sampled_from([evict_thirds, jax.jit(evict_thirds)]))
    def evict_matching(self, evict):
        self.state = evict(self.buffer, self.state)
        for model in self.models:
            model.remove([entry for entry in model.entries if entry.item % 3 == 0], "evicted")

    @rule(version=versions)
    def set_version(self, version):
        self.state = self.buffer.set_version(self.state, version)
        for model in self.models:
            model.set_version(version)


class Sources(Pair):
    def __init__(self, *members):
        states = tuple(member.init(0) for member in members)
        super().__init__(jxr.Mixed(members, [3, 1]), members, states, (0, 0))

    def add_halves(self, items, **per_row):
        for source, half in enumerate([slice(HALF), slice(HALF, None)]):
            own = {name: jax.device_put(values[half]) for name, values in per_row.items()}
            self.state = self.buffer.add(self.state, items[half], source=source, **own)

    def default_priority(self):
        return None

    def shares(self):
        shares = [share * bool(own) for share, own in zip([3, 1], self.chances(), strict=True)]
        return [share / (sum(shares) or 1) for share in shares]

    def contents(self):
        return list(map(jxr.Buffer.contents, self.buffer.buffers, self.state))

    def check_counts(self):
        stats = map(jxr.Buffer.stats, self.buffer.buffers, self.state)
        assert list(map(counts, stats)) == [+model.counts for model in self.models]


KINDS = {
    "sharded-prioritized": lambda: Shards(jxr.prioritized(5, 0.5, 0, max_staleness=2)),
    "sharded-shuffle": lambda: Shards(jxr.shuffle(5)),
    "mixed": lambda: Sources(jxr.prioritized(5, 0.5, 0), jxr.uniform(9)),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "mixed"))
def test_any_sequence_of_calls_on_a_wrapper_keeps_the_laws(kind):
    check_machine(KINDS[kind])
