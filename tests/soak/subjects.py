"""Buffers paired with their plain-Python models. `change` makes the same random calls on both."""

import collections
import itertools

import jax
import numpy as np
from episode_model import Episodes, Moment
from helpers import counts
from laws import id_rows, model_of
from model import Entry, Model

import jaxreplay as jxr
from soak.table import Row, Table

ROWS = 64  # Of each add, update and eviction. Masks vary instead, so that little is compiled.
POPPED = 8
ENVS = 4
AIMED = 2**15  # Hindsight's goals are added to an observation in multiples of this.


class Subject:
    def __init__(self, replay, rng, capacity):
        self.replay, self.rng, self.names = replay, rng, itertools.count(1)
        self.ids = {}  # Of every entry that was ever added.
        self.recent = collections.deque(maxlen=2 * capacity)
        self.options = {}  # Of the next draw.

    def sample(self, n):
        return self.replay.sample(n, **self.options)

    def priorities(self):
        """One in twenty is 0, and the others span a factor of 256."""
        return np.float32(2 ** self.rng.uniform(-5, 3, ROWS) * self.mask(0.95))

    def mask(self, share):
        return self.rng.random(ROWS) < share

    def note(self, receipt, entries):
        assert receipt.accepted.tolist() == [entry is not None for entry in entries]
        self.id_leaves, self.id_structure = jax.tree.flatten(receipt.ids)
        self.ids |= dict(zip(entries, id_rows(receipt.ids), strict=True))
        self.recent.extend(filter(None, entries))

    def pick(self):
        """Ids and their entries, some of which have left."""
        chosen = self.rng.choice(len(self.recent), ROWS, replace=len(self.recent) < ROWS)
        entries = [self.recent[i] for i in chosen]
        columns = zip(zip(*map(self.ids.get, entries), strict=True), self.id_leaves, strict=True)
        return self.id_structure.unflatten([np.array(c, x.dtype) for c, x in columns]), entries

    def reprioritize(self):
        """An update, for the model to repeat. Each entry gets one value, however often it comes."""
        ids, entries = self.pick()
        values = dict(zip(entries, self.priorities().tolist(), strict=True))
        self.replay.update_priorities(ids, np.float32([values[entry] for entry in entries]))
        return values.items()

    def chances(self, entries):
        model = Model(self.replay.buffer)
        model.entries = list(entries)
        return model.probabilities(self.replay.buffer.sampler)


class Items(Subject):
    """A `Buffer`. An item is a name, and a value of `shape` that can be written back."""

    def __init__(self, buffer, rng, storage=None, shape=()):
        self.pattern = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
        example = {"name": 0, "value": self.pattern}
        replay, self.models = self.build(buffer, example, int(rng.integers(2**31)), storage)
        super().__init__(replay, rng, buffer.capacity * len(self.models))
        self.buffer, self.version = buffer, 0
        if self.models[0].in_order(buffer.sampler) is not None:
            self.options["by"] = jxr.Uniform()  # Only its pops go in order.
        for _ in range(0, buffer.capacity * len(self.models), ROWS):
            self.add()

    def build(self, buffer, example, seed, storage):
        return jxr.Stateful(buffer, example, seed=seed, storage=storage), [model_of(buffer)]

    def route(self):
        """The model that takes each row of an add, and the options that say so."""
        return np.zeros(ROWS, int), {}

    def probabilities(self, sampler):
        return self.models[self.options.get("bucket", 0)].probabilities(sampler)

    def change(self):
        self.version += 1
        if self.buffer.max_staleness is not None:
            self.replay.set_version(self.version)
            for model in self.models:
                model.set_version(self.version)
        self.add()
        self.pop()
        self.evict()
        if self.rng.random() < 0.5:  # So that draws meet both full buffers and holes.
            self.add()
        updates = self.reprioritize()
        for model in self.models:
            model.update(updates)
        if not self.buffer.unique:
            self.write_back()
        assert counts(self.replay.stats()) == sum(
            (model.counts for model in self.models), collections.Counter()
        )

    def add(self):
        names = np.int32([next(self.names) for _ in range(ROWS)])
        if self.buffer.unique:
            names -= self.rng.integers(0, 8, ROWS, np.int32) * (names > 8)
        priority, mask, (members, options) = self.priorities(), self.mask(0.9), self.route()
        version = self.version - self.rng.integers(0, 12, ROWS, np.int32)
        items = {"name": names, "value": np.multiply.outer(-names, self.pattern)}
        receipt = self.replay.offer(items, priority=priority, version=version, mask=mask, **options)
        columns = members, mask, names, priority, version, receipt.accepted
        entries = [
            self.models[member].add((name, -name), *rest) if offered else None
            for member, offered, name, *rest in zip(*(c.tolist() for c in columns), strict=True)
        ]
        self.note(receipt, entries)
        if isinstance(self.buffer.overflow, jxr.Reservoir):  # It chooses who leaves.
            (model,), kept = self.models, set(self.replay.contents().trim().data["name"].tolist())
            size = min(len(model.entries), self.buffer.capacity)
            model.remove({e for e in model.entries if e.item[0] not in kept}, "displaced")
            assert len(model.entries) == size

    def pop(self):
        bucket = {name: value for name, value in self.options.items() if name == "bucket"}
        model, chances = (
            self.models[bucket.get("bucket", 0)],
            self.probabilities(self.buffer.sampler),
        )
        places = self.table_of(chances).check(self.replay.pop(POPPED, **bucket))
        entries, order = list(chances), model.in_order(self.buffer.sampler)
        popped = [entries[place] for place in places]
        assert len(set(popped)) == POPPED
        assert order is None or popped == order[:POPPED]
        model.remove(set(popped), "popped")

    def evict(self):
        (ids, entries), mask = self.pick(), self.mask(0.25)
        self.replay.evict(ids, mask=mask)
        for model in self.models:
            model.remove(set(itertools.compress(entries, mask)), "evicted")

    def write_back(self):
        (ids, entries), values = self.pick(), self.rng.integers(0, 2**20, ROWS, np.int32)
        self.replay.update_items(ids, {"value": np.multiply.outer(values, self.pattern)})
        pairs = zip(entries, values.tolist(), strict=True)
        rows = [(entry, lambda old, v=value: (old[0], v), True) for entry, value in pairs]
        for model in self.models:
            model.rewrite(rows)

    def table(self):
        return self.table_of(self.probabilities(self.options.get("by", self.buffer.sampler)))

    def table_of(self, chances):
        def data(name, value):
            return {"name": name, "value": value * self.pattern}

        rows = [Row(data(*e.item), self.ids[e], e.priority, e.version) for e in chances]
        return Table(rows, list(chances.values()), lambda data: data["name"])


class Buckets(Items):
    """Three buckets. Each round pops and draws from one of them."""

    def build(self, buffer, example, seed, storage):
        replay = jxr.Stateful(jxr.Bucketed(buffer, 3), example, seed=seed, storage=storage)
        return replay, [model_of(buffer) for _ in range(3)]

    def route(self):
        self.options["bucket"] = int(self.rng.integers(3))
        buckets = self.rng.integers(0, 3, ROWS)
        return buckets, {"bucket": buckets}


class Shards(Items):
    """A shard on each of two devices."""

    def build(self, buffer, example, seed, storage):
        mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
        replay = Threaded(jxr.Sharded(buffer, mesh, "data"), example, seed)
        return replay, [model_of(buffer) for _ in range(2)]

    def route(self):
        return np.arange(ROWS) // (ROWS // 2), {}

    def probabilities(self, sampler):
        weights = self.models[0].weights(sampler) | self.models[1].weights(sampler)
        total = sum(weights.values())
        return {entry: weight / total for entry, weight in weights.items()}

    def pop(self):
        """Shards have none."""


class Threaded:
    """Threads a state through pure methods, for a buffer that `Stateful` does not take."""

    def __init__(self, buffer, example, seed):
        self.buffer, self.state, self.key = buffer, buffer.init(example), jax.random.key(seed)

    def offer(self, items, **per_row):
        self.state, receipt = self.buffer.offer(self.state, items, **per_row)
        return receipt

    def sample(self, n):
        self.key, key = jax.random.split(self.key)
        return self.buffer.sample(self.state, key, n)

    def stats(self):
        return self.buffer.stats(self.state)

    def evict(self, ids, mask):
        self.state = self.buffer.evict(self.state, ids, mask=mask)

    def update_priorities(self, ids, priorities):
        self.state = self.buffer.update_priorities(self.state, ids, priorities)

    def update_items(self, ids, items):
        self.state = self.buffer.update_items(self.state, ids, items)


class Streams(Subject):
    """What the buffers of environments' steps share. An add is a chunk of `ROWS // ENVS` times."""

    def __init__(self, buffer, example, rng, storage):
        seed = int(rng.integers(2**31))
        super().__init__(
            jxr.Stateful(buffer, example, seed=seed, storage=storage), rng, buffer.capacity
        )
        for _ in range(0, buffer.capacity, ROWS):
            self.add()

    def change(self):
        self.add()
        for entry, priority in self.reprioritize():
            entry.priority = priority

    def offer(self, rows, entries, priority):
        chunk = rows, np.array([entry is not None for entry in entries]), priority
        rows, mask, priority = jax.tree.map(lambda x: x.reshape(-1, ENVS, *x.shape[1:]), chunk)
        self.note(self.replay.offer(rows, mask=mask, priority=priority), entries)


class Records(Streams):
    """A `SequenceBuffer` of names."""

    def __init__(self, buffer, rng, storage=None):
        self.envs = [[] for _ in range(ENVS)]
        super().__init__(buffer, 0, rng, storage)

    def add(self):
        names, priority = [next(self.names) for _ in range(ROWS)], self.priorities()
        rows = zip(names, priority.tolist(), self.mask(0.9), strict=True)
        entries = [Entry(name, p, 0, name) if offered else None for name, p, offered in rows]
        for env, records in enumerate(self.envs):
            records.extend(filter(None, entries[env::ENVS]))
        self.offer(np.int32(names), entries, priority)

    def table(self):
        buffer = self.replay.buffer
        windows = {
            records[t]: [record.item for record in records[t : t + buffer.length]]
            for records in self.envs
            for t in range(max(0, len(records) - buffer.capacity // ENVS), len(records))
            if t % buffer.period == 0 and t + buffer.length <= len(records)
        }
        chances = self.chances(windows)
        rows = [Row(windows[first], self.ids[first], first.priority, 0) for first in chances]
        return Table(rows, list(chances.values()), lambda data: data[:, 0])


class Steps(Streams):
    """A `TrajectoryBuffer`, whose observations have `shape`."""

    def __init__(self, buffer, rng, storage=None, shape=()):
        self.pattern = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
        self.model, self.shown = Episodes(buffer), [0] * ENVS
        example = self.widened(jxr.Step(0, 0, 0.0, 0, False, False, extras=0))
        super().__init__(buffer, example, rng, storage)

    def widened(self, row):
        return row._replace(
            obs=np.multiply.outer(row.obs, self.pattern),
            next_obs=np.multiply.outer(row.next_obs, self.pattern),
        )

    def add(self):
        events = ["go", "skip", "terminate", "truncate", "jump"]
        script = self.rng.choice(events, ROWS, p=[0.84, 0.08, 0.04, 0.02, 0.02])
        priority, fields, steps = self.priorities(), [], []
        for i, event in enumerate(script):
            env = i % ENVS
            obs, name = next(self.names) if event == "jump" else self.shown[env], next(self.names)
            ends = event == "terminate", event == "truncate"
            step = Moment(name, obs, name % 5 - 1.0, name, *ends, priority=float(priority[i]))
            fields.append(step.fields)
            steps.append(None if event == "skip" else step)
            if event != "skip":
                self.model.add(env, step)
                self.shown[env] = next(self.names) if step.ended else name
        rows = jxr.Step(*map(np.array, zip(*fields, strict=True)))
        self.offer(self.widened(rows), steps, priority)
        for episodes in self.model.envs:  # The model scans all that it keeps.
            while sum(map(len, episodes[1:])) > 2 * self.model.room:
                del episodes[0]

    def table(self):
        windows, view = self.model.windows(), self.model.view
        chances = self.chances(windows)
        rows = [Row(self.widened(windows[s]), self.ids[s], s.priority, 0) for s in chances]
        if isinstance(view, jxr.Sequences):
            return Table(rows, list(chances.values()), lambda data: data.action[:, view.burn_in])
        return Table(rows, list(chances.values()), lambda data: data.action)


class Goals(Steps):
    """Under `Hindsight`, a step gives a row as it was stored, and one for each of its goals."""

    @staticmethod
    def view(strategy):
        return jxr.Hindsight(
            lambda obs: obs,
            lambda step, goal: goal - step.action + step.reward,
            relabel_fn=lambda obs, goal: obs + AIMED * goal,
            strategy=strategy,
            gamma=0.5,
        )

    def table(self):
        windows, share, cells = self.model.windows(), self.model.view.share, []
        for step, chance in self.chances(windows).items():
            true, goals = windows[step], self.model.goals(step)
            assert max(goals) < AIMED
            for goal in [0, *goals]:
                data = true._replace(
                    obs=true.obs + AIMED * goal,
                    next_obs=true.next_obs + AIMED * goal,
                    reward=true.reward + (goal and goal - step.name),
                )
                frequency = chance * (share / len(goals) if goal else 1 - share)
                cells.append((Row(data, self.ids[step], step.priority, 0), chance, frequency))
        rows, chances, frequency = zip(*cells, strict=True)
        return Table(rows, chances, self.key, frequency)

    @staticmethod
    def key(data):
        goal = data.obs // AIMED
        return (data.action & 511) << 10 | (goal & 511) << 1 | (goal > 0)
