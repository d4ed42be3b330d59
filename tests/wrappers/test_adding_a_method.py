"""A new method by id is written in `changes.py`, named in `stateful.py`, and works everywhere."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, filled, held

import jaxreplay as jxr
from jaxreplay._base import checks
from jaxreplay._buffers.operation import Change
from jaxreplay._buffers.replay import SupportsUpdate, checked_engine

pytestmark = pytest.mark.usefixtures("quick_compile")


def scale(ids, factors):
    return Change(
        _scale, ids, (checks.per_row(factors, np.int32, "factors", (len(ids),)),), "state"
    )


def _scale(core, state, ids, factors):
    slot = state.index.table.locate(ids)
    store = state.store.write(slot, state.store.read(slot) * factors)
    return dataclasses.replace(state, store=store)


@pytest.fixture(autouse=True)
def _with_scale(monkeypatch):
    def pure(self, state, ids, factors):
        return checked_engine(self, state).change(state, scale(ids, factors))

    def owning(self, ids, factors):
        self._change(scale(ids, factors))

    monkeypatch.setattr(SupportsUpdate, "scale", pure, raising=False)
    monkeypatch.setattr(jxr.Stateful, "scale", owning, raising=False)


def test_a_new_method_reaches_each_bucket():
    buffer = jxr.Bucketed(jxr.fifo(2), 2)
    state, receipt = buffer.offer(buffer.init(0), [1, 2, 3, 4], bucket=[0, 0, 0, 1])
    state = jax.jit(buffer.scale)(state, receipt.ids, jnp.array([0, 10, 100, -1]))
    assert [held(buffer, state, bucket=i) for i in (0, 1)] == [[20, 300], [-4]]


def test_a_new_method_reaches_each_source_of_a_mix():
    mixed = jxr.Mixed([jxr.uniform(4), jxr.prioritized(3)])
    states = filled(mixed.buffers[0], [1]), filled(mixed.buffers[1], [2])
    batch = mixed.sample(states, KEY, 2)
    states = mixed.scale(states, batch.ids, 10 + batch.source)
    assert list(map(held, mixed.buffers, states)) == [[10], [22]]


@pytest.mark.parametrize("n", [3, 4])  # Only 4 ids divide among the shards.
def test_a_new_method_reaches_each_shard(n):
    buffer = jxr.Sharded(jxr.uniform(2), jax.make_mesh((2,), ("data",)), "data")
    state, receipt = buffer.offer(buffer.init(0), np.arange(1, 5))
    ids = jax.device_get(receipt.ids)[::-1][:n]
    state = buffer.scale(state, ids, [10, 100, 1000, -1][:n])
    assert held(buffer, state) == [1 if n == 3 else -1, 2000, 300, 40]


@pytest.mark.parametrize("where", [{}, {"bucket": 1}])
def test_a_new_method_works_through_stateful_at_any_length(where):
    replay = jxr.Stateful(jxr.Bucketed(jxr.fifo(3), 2) if where else jxr.fifo(3), 0)
    ids = replay.offer([1, 1, 1], **where).ids
    for n in (1, 2, 3):  # The third length is padded.
        replay.scale(ids[:n], np.full(n, 2))
    assert replay.contents(**where).data.tolist() == [8, 4, 2]
