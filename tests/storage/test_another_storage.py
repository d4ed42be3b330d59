"""A new kind of storage is one small class, on which every buffer, sampler and view works."""

import jax
import numpy as np
import pytest
from helpers import bits, check_machine
from laws import EXAMPLE, Laws, by_x

import jaxreplay as jxr
from jaxreplay._storage.storage import Storage

pytestmark = pytest.mark.usefixtures("quick_compile")


class NumpyStorage(Storage):
    """Converting to NumPy fails on traced values, so nothing here can run in compiled code."""

    like = capacity = None

    @classmethod
    def empty(cls, like, capacity):
        self = cls()
        self.like, self.capacity = like, capacity
        self.arrays = jax.tree.map(lambda x: np.zeros((capacity + 1, *x.shape), x.dtype), like)
        return self

    def read(self, slot):
        slot = np.asarray(slot)
        return jax.tree.map(lambda array: array.take(slot, axis=0, mode="clip"), self.arrays)

    def write(self, slot, items):
        real = (slot := np.asarray(slot)) < self.capacity
        for array, rows in zip(*map(jax.tree.leaves, (self.arrays, items)), strict=True):
            array[slot[real]] = np.asarray(rows)[real]
        return self


class InNumpy(jxr.Stateful):
    _storage = NumpyStorage


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer",
    [
        jxr.prioritized(5),
        jxr.shuffle(5, unique=True, max_staleness=2),
        jxr.roulette(9, temperature=0.5, unique=by_x),
        jxr.reservoir(5),
        jxr.fifo(5),
    ],
    ids=lambda buffer: type(buffer.overflow).__name__ + type(buffer.sampler).__name__,
)
def test_it_keeps_the_laws(buffer):
    check_machine(lambda: Laws(lambda buffer: InNumpy(buffer, EXAMPLE), buffer))


@pytest.mark.parametrize(
    "view",
    [
        jxr.NStep(3, history=2),
        pytest.param(jxr.Sequences(3, period=2, burn_in=1), marks=pytest.mark.slow),
        pytest.param(
            jxr.Hindsight(
                lambda obs: obs, lambda _, goal: goal, relabel_fn=lambda obs, goal: obs - goal
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda view: type(view).__name__,
)
def test_every_view_draws_from_it_what_it_draws_from_the_device(view):
    buffer = jxr.TrajectoryBuffer(40, num_envs=2, view=view, sampler=jxr.Prioritized())

    def draws(kind):
        replay, rng = kind(buffer, jxr.Step(0, 0, 0.0, 0, False, False)), np.random.default_rng(0)
        for time in range(0, 60, 6):
            obs = np.arange(time, time + 6)[:, None] + [0, 100]
            replay.add(jxr.Step(obs, obs, obs / 2, obs + 1, *rng.random((2, 6, 2)) < 0.1))
            batch = replay.sample(8)
            replay.update_priorities(batch.ids, rng.random(8))
            replay.end_episodes(rng.random(2) < 0.2)
            assert batch.valid.all()
            yield bits((batch, replay.get(batch.ids), replay.contents(), replay.stats()))
        yield bits(replay.state)

    assert list(draws(InNumpy)) == list(draws(jxr.Stateful))
