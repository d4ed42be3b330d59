"""States of every kind, for the checkpoint tests and their child process.

`python saved_states.py DIR` loads each from DIR, and writes what it then does to DIR/after.npz.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr


class Pose(NamedTuple):
    xy: object
    lost: object


RECORD = {"id": 0, "pose": Pose(np.zeros(2, jnp.bfloat16), False), "none": np.zeros((0, 3))}
STEP = jxr.Step(0, 0, 0.0, 0, False, False)
RATES = np.float32([0.3, 0.7])

# Each buffer and its example. The sweep has a stack of states, one for each of RATES.
CASES = {
    "prioritized": (jxr.prioritized(40), RECORD),
    "softmax sweep": (jxr.roulette(40, temperature=RATES), 0),
    "buckets": (jxr.Bucketed(jxr.shuffle(20, unique=lambda x: x % 50), 2), 0),
    "trajectories": (
        jxr.TrajectoryBuffer(
            40, num_envs=2, view=jxr.NStep(3, history=2), sampler=jxr.Prioritized()
        ),
        STEP,
    ),
}
# How many rows each state is offered, and whether every third item is then evicted.
FILLS = {"empty": (0, False), "full": (40, False), "wrapped": (58, False), "holed": (58, True)}


def offer(buffer, example, state, first, n):
    number = first + jnp.arange(60)
    options = {"mask": number < first + n, "priority": jnp.sin(number) ** 2}
    items = number
    if example is RECORD:
        xy = jnp.stack([number / 3, -number], axis=1).astype(jnp.bfloat16)
        items = {"id": number, "pose": Pose(xy, number % 2 == 0), "none": jnp.zeros((60, 0, 3))}
    if example is STEP:
        items = jxr.Step(number, number, number / 7, number + 2, number % 13 == 0, number < 0)
        items, options = jax.tree.map(lambda rows: rows.reshape(30, 2), (items, options))
    if isinstance(buffer, jxr.Bucketed):
        options["bucket"] = jnp.where(number == 57, 9, number % 2)
    return buffer.offer(state, items, **options)


def compiled(name, fn):
    """`fn(buffer, example, ...)` with the rates as constants, as in a user's loop."""
    buffer, example = CASES[name]
    if name != "softmax sweep":
        return jax.jit(lambda *args: fn(buffer, example, *args))

    def one(temperature, *args):
        return fn(jxr.roulette(40, temperature=temperature), example, *args)

    def both(*args):
        axes = (0, *(None if np.isscalar(a) or hasattr(a, "shape") else 0 for a in args))
        return jax.vmap(one, axes)(RATES, *args)

    return jax.jit(both)


def fill(buffer, example, n, holes):
    state, receipt = offer(buffer, example, buffer.init(example), 0, n)
    if example is not STEP:
        state = buffer.evict(state, receipt.ids, mask=holes & (jnp.arange(60) % 3 == 0))
    return state, receipt.ids


def go_on(buffer, example, state, ids):
    """Draws, uses ids from before the save, adds more, and draws again."""
    where = {"bucket": 1} if isinstance(buffer, jxr.Bucketed) else {}

    def turn(state, first):
        seen = buffer.sample(state, jax.random.key(1), 64, **where), buffer.stats(state)
        old = buffer.get(state, ids)
        state = buffer.update_priorities(state, ids, old.priority + 1)
        state, receipt = offer(buffer, example, state, first, 10)
        return state, (seen, old, receipt)

    return jax.lax.scan(turn, state, jnp.array([58, 68, 78]))[1]


def as_bytes(tree):
    return np.concatenate([np.asarray(x).ravel().view(np.uint8) for x in jax.tree.leaves(tree)])


def after_loading(folder):
    for name, (buffer, example) in CASES.items():
        continued, (_, ids) = compiled(name, go_on), jax.eval_shape(compiled(name, fill), 0, False)
        for how in FILLS:
            path = folder / name / how
            state, ids = jxr.load(path, buffer, example), jxr.saving.load_extras(path, ids)
            yield f"{name}, {how}", as_bytes(continued(state, ids))


if __name__ == "__main__":
    from quick import quick

    with quick():
        np.savez(Path(sys.argv[1], "after.npz"), **dict(after_loading(Path(sys.argv[1]))))
