"""Races cpprb and a NumPy ring from a Python loop: add NumPy rows, sample to the device, update.

Name a part, such as `adds`, to run only that.
"""

import itertools
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cycle import errors, vectors
from race import Result, alternate, is_installed, show

import jaxreplay as jxr

CAPACITY = 2**20
STEPS = 300
BETA = 0.4
ROUNDS = 41
# For each step, the shape of its adds, and how many rows it then draws.
CASES = {"batches of 32": ((1, 32), 256), "single adds": ((4,), 32)}
EXAMPLE = vectors(jax.random.key(0))
Rows = dict[str, np.ndarray]


def inputs(shape: tuple[int, ...], turn: int, steps: int = STEPS) -> list[list[Rows]]:
    rows = jax.device_get(vectors(jax.random.key(turn), steps, *shape))
    return [
        [{name: field[step, i] for name, field in rows.items()} for i in range(shape[0])]
        for step in range(steps)
    ]


def everything() -> Rows:
    return jax.tree.map(np.array, vectors(jax.random.key(99), CAPACITY))


def cpprb_buffer() -> Any:
    import cpprb

    fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in EXAMPLE.items()}
    return cpprb.PrioritizedReplayBuffer(CAPACITY, fields)


@jax.jit
def learn(data: dict[str, jax.Array], weights: Any = 1.0) -> tuple[jax.Array, jax.Array]:
    """Stands in for a learner: it reads every field, and gives a loss and new priorities."""
    data = {name: field.reshape(len(field), -1) for name, field in data.items()}
    loss = sum(jnp.sum(weights * field[:, -1]) for field in data.values())
    return loss, errors(data | {"reward": data["reward"][:, 0]})


@jax.jit
def learn_from(batch: jxr.Batch) -> tuple[jax.Array, jax.Array]:
    return learn(batch.data, batch.importance_weights(BETA))


class Ring:
    """The uniform buffer that people write by hand."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._next = 0
        self._rng = np.random.default_rng(0)

    def add(self, row: Rows) -> None:
        for name, value in row.items():
            self._rows[name][self._next] = value
        self._next = (self._next + 1) % CAPACITY

    def sample(self, n: int) -> Rows:
        slots = self._rng.integers(CAPACITY, size=n)
        return {name: field[slots] for name, field in self._rows.items()}


def prioritized() -> Iterator[Result]:
    replay = jxr.Stateful(jxr.prioritized(CAPACITY), EXAMPLE)
    replay.add(everything())
    if is_installed("cpprb"):
        peer = cpprb_buffer()
        peer.add(**everything())

    def ours(drawn: int, steps: list[Any]) -> Any:
        for adds in steps:
            for rows in adds:
                replay.add(rows)
            batch = replay.sample(drawn)
            loss, priorities = learn_from(batch)
            replay.update_priorities(batch.ids, priorities)
        return loss, replay.total_weight()  # This carries out the last update.

    def theirs(drawn: int, steps: list[Any]) -> Any:
        for adds in steps:
            for rows in adds:
                peer.add(**rows)
            batch = peer.sample(drawn, beta=BETA)
            indexes, weights = batch.pop("indexes"), batch.pop("weights")
            loss, priorities = learn(batch, weights)  # The quickest way to the device.
            peer.update_priorities(indexes, np.array(priorities))
        return loss

    def learner_alone(drawn: int, steps: list[Any]) -> Any:
        batch = replay.sample(drawn)
        return [learn_from(batch) for _ in steps][-1]

    if is_installed("cpprb"):
        rival, run, limit = "cpprb", theirs, 1
    else:
        rival, run, limit = "the learner alone", learner_alone, None
    for name, (shape, drawn) in CASES.items():
        jobs = {"ours": partial(ours, drawn), "peer": partial(run, drawn)}
        times = alternate(jobs, partial(inputs, shape), ROUNDS)
        our_cost, their_cost = (seconds / STEPS * 1e6 for seconds in times.values())
        yield Result(f"Stateful, prioritized, {name}", "µs", our_cost, rival, their_cost, limit)


def uniform() -> Iterator[Result]:
    replay = jxr.Stateful(jxr.uniform(CAPACITY), EXAMPLE)
    replay.add(everything())
    ring = Ring(everything())

    def loop(add: Callable[[Rows], None], sample: Callable[[], Any], steps: list[Any]) -> Any:
        for adds in steps:
            for row in adds:
                add(row)
            loss, _ = learn(sample())
        return loss

    jobs = {
        "ours": partial(loop, replay.add, lambda: replay.sample(32).data),
        "ring": partial(loop, ring.add, lambda: ring.sample(32)),
    }
    times = alternate(jobs, partial(inputs, (4,)), ROUNDS)
    our_cost, their_cost = (seconds / STEPS * 1e6 for seconds in times.values())
    yield Result("Stateful, uniform, single adds", "µs", our_cost, "a NumPy ring", their_cost, 1.3)


def adds() -> Iterator[Result]:
    """Times a single add, with its share of carrying out the writes."""
    count = 2048

    def as_step(row: Rows) -> jxr.Step:
        return jxr.Step(
            row["obs"], row["action"], row["reward"], row["next_obs"], row["done"], False
        )

    def episode(turn: int) -> dict[str, list[Any]]:
        rows = [row for (row,) in inputs((1,), turn, count)]
        for row, following in itertools.pairwise(rows):
            following["obs"] = row["next_obs"]
        return {"rows": rows, "steps": list(map(as_step, rows))}

    def ours(replay: jxr.Stateful, form: str, given: dict[str, list[Any]]) -> int:
        for item in given[form]:
            replay.add(item)
        return len(replay)

    def theirs(peer: Any, given: dict[str, list[Any]]) -> None:
        for row in given["rows"]:
            peer.add(**row)

    with tempfile.TemporaryDirectory() as folder:
        storages = {
            "device": lambda _: None,
            "host": lambda _: jxr.HostStorage(),
            "compressed": lambda _: jxr.HostStorage(compress=True),
            "disk": lambda name: jxr.DiskStorage(f"{folder}/{name}"),
        }
        trajectories = jxr.TrajectoryBuffer(CAPACITY, view=jxr.NStep(3), sampler=jxr.Prioritized())
        buffers = {
            "add": (jxr.prioritized(CAPACITY), EXAMPLE, "rows"),
            "step": (trajectories, as_step(EXAMPLE), "steps"),
        }
        jobs = {"cpprb": partial(theirs, cpprb_buffer())}
        for what, (buffer, example, form) in buffers.items():
            for where, storage in storages.items():
                replay = jxr.Stateful(buffer, example, storage=storage(form))
                jobs[f"Stateful, a single {what}, {where}"] = partial(ours, replay, form)
        times = alternate(jobs, episode, 15)
    micros = {name: seconds / count * 1e6 for name, seconds in times.items()}
    peer = micros.pop("cpprb")
    for case, our_cost in micros.items():
        yield Result(case, "µs", our_cost, "cpprb", peer, 1)


def programs() -> Iterator[Result]:
    """Counts compilations in a loop of 0 to 40 adds, a sample of 32 or 64, and maybe an update."""
    steps = 2000
    rng = random.Random(0)
    replay = jxr.Stateful(jxr.prioritized(10_000), EXAMPLE)
    row = jax.device_get(EXAMPLE)
    compilations = []
    patterns = set()

    def listen(event: str, *_: Any, **__: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    replay.add(row)
    jax.monitoring.register_event_duration_secs_listener(listen)
    for _ in range(steps):
        count = rng.randint(0, 40)
        n = rng.choice([32, 64])
        updates = rng.random() < 0.5
        patterns.add((count, n, updates))
        for _ in range(count):
            replay.add(row)
        batch = replay.sample(n)
        if updates:
            replay.update_priorities(batch.ids, batch.probability)
    jax.monitoring.unregister_event_duration_listener(listen)
    case = "Stateful, compilations in an irregular loop"
    yield Result(case, "programs", len(compilations), "its patterns of calls", len(patterns), 0.1)


def results(only: str = "") -> Iterator[Result]:
    for part in (prioritized, uniform, adds, programs):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
