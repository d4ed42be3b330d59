"""Measures how full and how fast `pack` is, and what compression leaves of padding."""

import operator
from collections.abc import Iterator

import jax
import numpy as np
from memory import status
from race import Result, alternate, show

import jaxreplay as jxr

PROMPT = 1024
GENERATED = 7168
VOCABULARY = 150_000
ROOM = PROMPT + GENERATED


def rollouts(n: int, seed: int) -> jxr.Rollout:
    """Returns random rollouts, whose log-normal lengths fill 17% of 8,192 tokens."""
    rng = np.random.default_rng(seed)
    sizes = np.clip(rng.lognormal(np.log(880), 1, n).astype(int), 2, ROOM)
    prompts = sizes // 8
    return jxr.Rollout.from_lists(
        [rng.integers(VOCABULARY, size=size) for size in prompts],
        [rng.integers(VOCABULARY, size=size) for size in sizes - prompts],
        [-rng.exponential(size=size) for size in sizes - prompts],
        reward=rng.random(n),
        generation_step=0,
        max_prompt_length=PROMPT,
        max_generated_length=GENERATED,
    )


def results() -> Iterator[Result]:
    batch = rollouts(4096, 0)
    before = status("VmRSS")
    share = np.mean(batch.prompt_length + batch.generated_length) / ROOM
    storage = jxr.HostStorage(compress=True)
    example = jxr.Rollout.example(PROMPT, GENERATED)
    replay = jxr.Stateful(jxr.fifo(16 * 4096), example, storage=storage)
    for start in range(0, replay.buffer.capacity, 64):
        rows = slice(start % 4096, start % 4096 + 64)
        replay.add(jax.tree.map(operator.itemgetter(rows), batch))
    used = status("VmRSS") - before
    padded = replay.buffer.nbytes(example) / 1e9
    yield Result(f"Compressed rollouts, {share:.0%} full", "GB", used, "padded", padded, 1 / 3)

    packed = (jxr.pack(rollouts(512, seed), ROOM).segment_ids for seed in range(20))
    worst = min(packed, key=lambda ids: np.mean(ids > 0))
    empty = int(np.sum(worst == 0))
    yield Result("Padding in 512 packed rollouts", "tokens", empty, "all", worst.size, 0.05)

    jobs = {
        "pack": lambda _: jxr.pack(batch, ROOM),
        "copy": lambda _: jax.tree.map(np.copy, batch),
    }
    our_cost, their_cost = alternate(jobs, lambda _: None, rounds=11).values()
    yield Result("Packing 4,096 rollouts", "ms", our_cost * 1e3, "a copy", their_cost * 1e3, 5)


if __name__ == "__main__":
    show(results())
