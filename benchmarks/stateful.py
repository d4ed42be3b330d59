"""Races cpprb from a Python loop: add NumPy rows, sample to the device, and update."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cpprb
import jax
import jax.numpy as jnp
import numpy as np
from cycle import errors, vectors
from race import Result, alternate, show

import jaxreplay as jxr

CAPACITY, STEPS, BETA = 2**20, 300, 0.4
# For each step, the shape of its adds, and how many rows it then draws.
CASES = {"batches of 32": ((1, 32), 256), "single adds": ((4,), 32)}


def inputs(lead: tuple[int, ...], turn: int) -> list[list[dict[str, np.ndarray]]]:
    rows = jax.device_get(vectors(jax.random.key(turn), STEPS, *lead))
    return [
        [{name: field[step, i] for name, field in rows.items()} for i in range(lead[0])]
        for step in range(STEPS)
    ]


@jax.jit
def learn(data: dict[str, jax.Array], weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Stands in for a learner: it reads every field, and gives a loss and new priorities."""
    data = {name: field.reshape(len(field), -1) for name, field in data.items()}
    loss = sum(jnp.sum(weights * field[:, -1]) for field in data.values())
    return loss, errors(data | {"reward": data["reward"][:, 0]})


@jax.jit
def learn_from(batch: jxr.Batch) -> tuple[jax.Array, jax.Array]:
    return learn(batch.data, batch.importance_weights(BETA))


def results() -> Iterator[Result]:
    everything = jax.device_get(vectors(jax.random.key(99), CAPACITY))
    replay = jxr.Stateful(jxr.prioritized(CAPACITY), vectors(jax.random.key(0)))
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in everything.items()}
    peer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields)
    replay.add(everything)
    peer.add(**everything)

    def ours(drawn: int, steps: list[Any]) -> Any:
        for adds in steps:
            for rows in adds:
                replay.add(rows)
            batch = replay.sample(drawn)
            loss, priorities = learn_from(batch)
            replay.update_priorities(batch.ids, priorities)
        return loss, replay.total_weight()  # Which waits for the last update.

    def theirs(drawn: int, steps: list[Any]) -> Any:
        for adds in steps:
            for rows in adds:
                peer.add(**rows)
            batch = peer.sample(drawn, beta=BETA)
            indexes, weights = batch.pop("indexes"), batch.pop("weights")
            loss, priorities = learn(batch, weights)  # The quickest way to the device.
            peer.update_priorities(indexes, np.array(priorities))
        return loss

    for name, (lead, drawn) in CASES.items():
        jobs = {"ours": partial(ours, drawn), "peer": partial(theirs, drawn)}
        we, they = (t / STEPS * 1e6 for t in alternate(jobs, partial(inputs, lead), 15).values())
        yield Result(f"Stateful, prioritized, {name}", "µs", we, "cpprb", they, 1)


if __name__ == "__main__":
    show(results())
