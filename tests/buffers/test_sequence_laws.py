"""`SequenceBuffer` against a plain list of records for each environment."""

import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
from devices import as_if_on
from helpers import KEY, assert_distributed, check_machine, counts, held, slow_but
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from laws import by_age, rows_of

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

ENVS, CHUNK, DRAWN = 3, 9, 4
EXAMPLE = {"name": 0, "z": 0.0}
event = st.sampled_from(["go"] * 4 + ["skip", "bad"])
events = rows_of(event, ENVS)
envs = st.integers(0, ENVS - 1)


@dataclasses.dataclass(eq=False)
class Record:
    name: int
    priority: float
    z: float = 0.0
    uses: int = 0
    is_last: bool = False  # Whether its stream was cut after it.


@jax.jit
def look(buffer, state, key):
    ends = [buffer.sample(state, None, DRAWN, by=by) for by in (jxr.Oldest(), jxr.Newest())]
    facts = buffer.size(state), buffer.can_sample(state), buffer.stats(state)
    return buffer.contents(state), buffer.sample(state, key, DRAWN), *ends, *facts


class Records(RuleBasedStateMachine):
    def __init__(self, buffer):
        super().__init__()
        self.buffer, self.state, self.numbers = buffer, buffer.init(EXAMPLE), itertools.count(1)
        self.envs, self.first_kept = [[] for _ in range(ENVS)], [0] * ENVS
        self.refused, self.drawn, self.last_offered = 0, [], None

    def key(self):
        return np.array([0, next(self.numbers)], np.uint32)

    def windows(self, period=None):
        """By their first record, oldest first."""
        length, period = self.buffer.length, period or self.buffer.period
        windows = {
            records[t]: records[t : t + length]
            for records, first in zip(self.envs, self.first_kept, strict=True)
            for t in range(first, len(records) - length + 1)
            if t % period == 0 and not any(r.is_last for r in records[t : t + length - 1])
        }
        return dict(sorted(windows.items(), key=lambda pair: pair[0].name))

    def cut(self, env):
        for newest in self.envs[env][-1:]:
            newest.is_last = True

    def pass_priority_back(self, records):
        if self.buffer.priority_from == "last" and len(records) >= self.buffer.length:
            records[-self.buffer.length].priority = records[-1].priority

    def forget(self):
        room = self.buffer.capacity // ENVS
        for env, records in enumerate(self.envs):
            self.first_kept[env] = max(self.first_kept[env], len(records) - room)

    def firsts(self, batch):
        """The record at which each valid row starts, having checked the row against its window."""
        by_name = {first.name: window for first, window in self.windows().items()}
        assert not any(np.asarray(field)[~batch.valid].any() for field in batch.data.values())
        batch, firsts = batch.trim(), []
        for names, z, priority in zip(*batch.data.values(), batch.priority, strict=True):
            window = by_name[names[0]]
            assert list(zip(names, z, strict=True)) == [(r.name, r.z) for r in window]
            assert priority == window[0].priority
            firsts.append(window[0])
        return firsts

    @rule(script=rows_of(events, 1) | rows_of(events, CHUNK))
    def add(self, script):
        self.offer(np.array(script[0] if len(script) == 1 else script))

    @rule(script=rows_of(event, CHUNK), env=envs | rows_of(envs, CHUNK))
    def add_by_env(self, script, env):
        self.offer(np.array(script), env)

    def offer(self, script, env=None):
        env_of_row = np.broadcast_to(np.arange(ENVS) if env is None else env, script.shape)
        names = np.reshape([next(self.numbers) for _ in script.flat], script.shape)
        priority = jax.device_put(np.float32(np.where(script == "bad", math.nan, names % 4)))
        items = {"name": names, "z": 0.0 * names}
        self.state, receipt = self.buffer.offer(
            self.state, items, env=env, mask=script != "skip", priority=priority
        )
        assert receipt.accepted.tolist() == (script == "go").ravel().tolist()
        for happens, own, name in zip(script.flat, env_of_row.flat, names.flat, strict=True):
            if happens == "go":
                self.envs[own].append(Record(name, name % 4))
                self.pass_priority_back(self.envs[own])
            elif happens == "bad":
                self.cut(own)
        if script.shape == (CHUNK,):
            self.last_offered = receipt.ids, names
        self.refused += np.sum(script == "bad")
        self.forget()

    @rule(mask=st.none() | rows_of(st.booleans(), ENVS))
    def end_episodes(self, mask):
        self.state = self.buffer.end_episodes(self.state, mask)
        for env in np.flatnonzero(mask or [True] * ENVS):
            self.cut(env)

    @rule()
    def draw_for_later(self):
        batch = self.buffer.sample(self.state, self.key(), DRAWN)
        windows = [self.windows()[first] for first in self.firsts(batch)]
        self.drawn.append((batch.ids, self.buffer.window_ids(self.state, batch.ids), windows))

    @precondition(lambda self: self.drawn)
    @rule(back=st.integers(0, 2), priority=st.sampled_from([0.0, 0.5, 8.0]))
    def write_back_late(self, back, priority):
        ids, steps, windows = self.drawn[-1 - back % len(self.drawn)]
        z = next(self.numbers) + np.arange(DRAWN * self.buffer.length).reshape(DRAWN, -1)
        self.state = self.buffer.update_items(self.state, steps, {"z": z})
        self.state = self.buffer.update_priorities(self.state, ids, priority)
        for window, values in zip(windows, z, strict=False):
            window[0].priority = priority
            for record, value in zip(window, values, strict=True):
                record.z = value

    @precondition(lambda self: self.buffer.sampler == jxr.LeastUsed())
    @rule()
    def take(self):
        uses = sorted(first.uses for first in self.windows())
        self.state, batch = self.buffer.take(self.state, self.key(), DRAWN)
        firsts = self.firsts(batch)
        assert [first.uses for first in firsts] == uses[:DRAWN]
        assert len(set(firsts)) == len(firsts)
        for first in firsts:
            first.uses += 1

    @precondition(lambda self: self.last_offered)
    @rule()
    def get_one_field_of_any_stored_window(self):
        ids, names = self.last_offered
        windows = {first.name: window for first, window in self.windows(period=1).items()}
        batch = self.buffer.get(self.state, ids, fields=["name"])
        assert batch.valid.tolist() == [name in windows for name in names]
        expected = [[record.name for record in windows[name]] for name in names if name in windows]
        assert (batch.trim().data["name"].tolist(), batch.data["z"]) == (expected, None)

    @rule()
    def read_by_position(self):
        steps = np.arange(-1, self.buffer.capacity // ENVS + 1)
        found = self.buffer.records(self.state, np.arange(-1, ENVS + 1)[:, None], steps)["name"]
        expected = np.zeros_like(found)
        for env, first in enumerate(self.first_kept):
            names = [record.name for record in self.envs[env][first:]]
            expected[env + 1, 1 : len(names) + 1] = names
        assert found.tolist() == expected.tolist()

    @rule()
    def save_and_load(self):
        arrays = jxr.saving.to_arrays(self.buffer, self.state)
        self.state = jxr.saving.from_arrays(arrays, self.buffer, EXAMPLE)

    @rule()
    def shrink_and_grow(self):
        buffer, small = self.buffer, dataclasses.replace(self.buffer, capacity=ENVS * 4)
        self.state = jxr.resize(small, jxr.resize(buffer, self.state, small), buffer)
        self.buffer, self.drawn, self.last_offered = small, [], None
        self.forget()
        self.buffer = buffer

    @invariant()
    def draws_are_the_true_windows(self):
        windows = list(self.windows())
        contents, sample, oldest, newest, size, ready, stats = jax.device_get(
            look(self.buffer, self.state, self.key())
        )
        assert self.firsts(contents) == windows
        assert (self.firsts(oldest), self.firsts(newest)) == (windows[:4], windows[::-1][:4])
        weights = {first: self.weight(first, windows) for first in windows}
        total = sum(weights.values())
        chances = [weights[first] / total for first in self.firsts(sample)]
        assert (len(chances), ready) == (DRAWN * bool(total), bool(total))
        np.testing.assert_allclose(sample.trim().probability, chances, rtol=1e-5)
        added, left = sum(map(len, self.envs)), sum(self.first_kept)
        expected = {"added": added, "displaced": left, "refused_invalid": self.refused}
        assert (size, counts(stats)) == (added - left, {k: n for k, n in expected.items() if n})

    def weight(self, first, windows):
        match self.buffer.sampler:
            case jxr.Prioritized():
                return first.priority
            case jxr.Softmax():
                return math.exp(first.priority)
            case jxr.LeastUsed():
                return first.uses == min(other.uses for other in windows)
        return 1


KINDS = {
    "uniform": (7, 3, 1, jxr.Uniform()),
    "period": (8, 2, 3, jxr.Uniform()),
    "whole-ring": (4, 4, 1, jxr.Prioritized(alpha=1, epsilon=0)),
    "single-records": (5, 1, 2, jxr.Softmax(1.0)),
    "least-used": (10, 3, 2, jxr.LeastUsed()),
    "priority-from-last": (7, 3, 2, jxr.Prioritized(alpha=1, epsilon=0)),
}


def check(kind):
    room, length, period, sampler = KINDS[kind]
    sizes = {"length": length, "period": period, "num_envs": ENVS}
    sizes["priority_from"] = "last" if kind == "priority-from-last" else "first"
    check_machine(lambda: Records(jxr.SequenceBuffer(ENVS * room + 1, sampler=sampler, **sizes)))


@pytest.mark.parametrize("kind", slow_but(KINDS, "least-used"))
def test_each_draw_is_a_true_window_and_each_true_window_can_be_drawn(kind):
    check(kind)


@pytest.mark.slow
@pytest.mark.optimized
def test_exactly_the_true_windows_are_drawn_with_all_optimizations():
    check("least-used")


@pytest.mark.slow
def test_exactly_the_true_windows_are_drawn_with_the_code_of_a_gpu():
    with as_if_on("cuda"):
        check("least-used")


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [(jxr.Highest(), {2}), (jxr.Lowest(), {0}), (jxr.Weighted(by_age), {1, 2})],
    ids=lambda value: type(value).__name__,
)
def test_ordered_and_weighted_samplers_choose_only_among_complete_windows(sampler, expected):
    buffer = jxr.SequenceBuffer(8, length=3, sampler=sampler)
    state = buffer.add(buffer.init(0), np.arange(5)[:, None], priority=np.arange(5.0)[:, None])
    batch = buffer.sample(state, KEY, 64 if len(expected) > 1 else 1)
    assert set(batch.data[:, 0].tolist()) == expected


def test_windows_of_environments_of_unequal_fill_are_equally_likely():
    buffer, names = jxr.SequenceBuffer(24, length=2, period=2, num_envs=2), np.arange(30)
    mask = ((names % 2 == 0) | (names < 10)).reshape(15, 2)
    state = buffer.add(buffer.init(0), names.reshape(15, 2), mask=mask)
    starts = [1, 5, 8, 12, 16, 20, 24]
    assert [window[0] for window in held(buffer, state)] == starts
    assert_distributed(buffer.sample(state, KEY, 20_000).data[:, 0], np.isin(names, starts))


def test_windows_between_cuts_are_equally_likely():
    buffer = jxr.SequenceBuffer(20, length=3, num_envs=2)
    names = np.arange(24).reshape(12, 2)
    priority = jax.device_put(np.float32(np.where(names == 9, math.nan, 1)))
    state = buffer.add(buffer.init(0), names[:8], priority=priority[:8])
    state = buffer.add(buffer.end_episodes(state, [True, False]), names[8:])
    starts = [3, 4, 6, 8, 10, 11, 13, 15, 16, 17, 18, 19]
    assert [window[0] for window in held(buffer, state)] == starts
    assert_distributed(buffer.sample(state, KEY, 20_000).data[:, 0], np.isin(names, starts))


def test_stateful_raises_once_short_runs_have_overwritten_every_window():
    replay = jxr.Stateful(jxr.SequenceBuffer(16, length=2), 0)
    replay.add(np.arange(2)[:, None])
    assert replay.sample(1).data.tolist() == [[0, 1]]
    replay.end_episodes()
    replay.sample(1)
    for _ in range(16):
        replay.add(5)
        replay.add(5, priority=jax.device_put(np.float32(math.nan)))
    with pytest.raises(RuntimeError, match="sample"):
        replay.sample(1)


@pytest.mark.slow
def test_cuts_reach_shards_and_outlast_resharding():
    def sharded(shards):
        one = jxr.SequenceBuffer(24 // shards, length=2, num_envs=4 // shards)
        return jxr.Sharded(one, jax.make_mesh((shards,), ("data",)), "data")

    four, two, names = sharded(4), sharded(2), np.arange(12).reshape(3, 4)
    state = four.end_episodes(four.add(four.init(0), names[0]), [True, False, False, False])
    state = four.end_episodes(four.add(state, names[1]), [False, False, False, True])
    state = jxr.saving.from_arrays(jxr.saving.to_arrays(four, state), two, 0)
    windows = held(two, two.add(state, names[2]))
    assert sorted(first for first, _ in windows) == [1, 2, 3, 4, 5, 6]
