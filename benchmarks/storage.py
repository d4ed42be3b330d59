"""Races host and disk storage against cpprb and TorchRL on Atari's frames, and times prefetching.

TMPDIR picks the disk.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import cpprb
import jax
import numpy as np
import torch
from race import Result, alternate, show
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

import jaxreplay as jxr

CAPACITY = 50_000
ADDED = 4
DRAWN = 512
STEPS = 10
SHAPE = (84, 84)
BUFFER = jxr.TrajectoryBuffer(CAPACITY, view=jxr.NStep(history=4))
EXAMPLE = jxr.Step(np.zeros(SHAPE, np.uint8), 0, 0.0, np.zeros(SHAPE, np.uint8), False, False)
Methods = tuple[Callable[[Any], Any], Callable[[int], Any]]  # Add, and sample.


class Frames:
    """One endless episode of random frames, in the form that each contender takes."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._last = np.zeros((4, *SHAPE), np.uint8)

    def next(self, n: int) -> dict[str, Any]:
        frames = np.concatenate([self._last, self._rng.integers(256, size=(n, *SHAPE), dtype="u1")])
        self._last = frames[-4:]
        no = np.zeros(n, bool)
        stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
        rest = {"action": np.zeros(n, np.int32), "reward": np.ones(n, np.float32), "done": no}
        last = {"obs": stacks[:-1].copy(), "next_obs": stacks[1:].copy(), **rest}
        first = {name: np.moveaxis(last[name], -1, 1).copy() for name in ("obs", "next_obs")}
        step = jxr.Step(frames[3:-1], rest["action"], rest["reward"], frames[4:], no, no)
        return {
            "ours": jax.tree.map(lambda field: field[:, None], step),
            "cpprb": last,
            "torchrl": TensorDict(first | rest, batch_size=[n]),
        }


def ours(storage: Any) -> Methods:
    replay = jxr.Stateful(BUFFER, EXAMPLE, storage=storage)
    return lambda rows: replay.add(rows["ours"]), lambda n: replay.sample(n).data


def of_cpprb() -> Methods:
    """Returns the methods of cpprb's buffer, which also stores each frame once."""
    fields = {"obs": {"shape": (*SHAPE, 4), "dtype": np.uint8}, "action": {"dtype": np.int32}}
    fields |= {"reward": {}, "done": {"dtype": bool}}
    peer = cpprb.ReplayBuffer(CAPACITY, fields, next_of="obs", stack_compress="obs")
    return lambda rows: peer.add(**rows["cpprb"]), peer.sample


def of_torchrl(storage: Any) -> Methods:
    """Returns the methods of TorchRL's buffer. It stores whole stacks, as is quickest."""
    peer = ReplayBuffer(storage=storage)
    return lambda rows: peer.extend(rows["torchrl"]), peer.sample


def for_jax(add: Any, sample: Any) -> Methods:
    """Returns methods whose batches go to the device, as ours do."""
    return add, lambda n: jax.device_put(sample(n))


def speed() -> Iterator[Result]:
    """Times DQN's cycle, which adds four steps and samples 512 or 32."""

    def cycle(add: Any, sample: Any, n: int) -> Callable[[Any], Any]:
        def run(steps: list[Any]) -> Any:
            for rows in steps:
                add(rows)
                batch = jax.block_until_ready(sample(n))
            return batch

        return run

    def one_at_a_time(add: Any, sample: Any) -> Callable[[Any], Any]:
        def run(frames: list[Any]) -> Any:
            for count, frame in enumerate(frames, 1):
                add(frame)
                if count % ADDED == 0:
                    batch = jax.block_until_ready(sample(32))
            return batch

        return run

    with tempfile.TemporaryDirectory() as folder:
        candidates = {
            "host": ours(jxr.HostStorage()),
            "disk": ours(jxr.DiskStorage(f"{folder}/ours")),
            "cpprb": of_cpprb(),
            "tensors": of_torchrl(LazyTensorStorage(CAPACITY)),
            "map": of_torchrl(LazyMemmapStorage(CAPACITY, scratch_dir=f"{folder}/theirs")),
        }
        frames = Frames()
        for _ in range(CAPACITY // 1000):
            rows = frames.next(1000)
            for add, _ in candidates.values():
                add(rows)
        candidates["cpprb to JAX"] = for_jax(*candidates["cpprb"])
        jobs = {name: cycle(*methods, DRAWN) for name, methods in candidates.items()}
        jobs |= {f"{name} 32": cycle(*candidates[name], 32) for name in ("host", "cpprb to JAX")}
        times = alternate(jobs, lambda _: [frames.next(ADDED) for _ in range(STEPS)], rounds=21)
        singly = {
            f"{name} singly": one_at_a_time(*candidates[name]) for name in ("host", "cpprb to JAX")
        }
        times |= alternate(singly, lambda _: [frames.next(1) for _ in range(STEPS * ADDED)], 41)
    ms = {name: seconds / STEPS * 1e3 for name, seconds in times.items()}
    case = "{}Storage, 512 Atari stacks".format
    yield Result(case("Host"), "ms", ms["host"], "cpprb", ms["cpprb to JAX"], 1)
    yield Result(case("Host"), "ms", ms["host"], "cpprb, left in NumPy", ms["cpprb"], 1)
    yield Result(case("Host"), "ms", ms["host"], "TorchRL's tensors", ms["tensors"], 1)
    yield Result(case("Disk"), "ms", ms["disk"], "TorchRL's memory map", ms["map"], 1)
    small = ms["host 32"], "cpprb", ms["cpprb to JAX 32"]
    yield Result("HostStorage, 32 Atari stacks", "ms", *small, 1)
    single = ms["host singly"], "cpprb", ms["cpprb to JAX singly"]
    yield Result("HostStorage, 32 Atari stacks, single adds", "ms", *single, 1)


def prefetch() -> Iterator[Result]:
    """Times what sampling adds to a learner that computes or sleeps for about 10 ms a step."""
    replay = jxr.Stateful(BUFFER, EXAMPLE, storage=jxr.HostStorage())
    frames = Frames()
    for _ in range(CAPACITY // 1000):
        replay.add(frames.next(1000)["ours"])
    torch.set_num_threads(1)
    weights = torch.randn(700, 700)
    draws = 200
    kept = replay.sample(DRAWN)

    def loop(learn: Callable[[], Any], batches: Callable[[], Any]) -> Callable[[Any], Any]:
        def run(_: Any) -> None:
            for batch in itertools.islice(batches(), draws):
                jax.block_until_ready(batch)
                learn()
                replay.update_priorities(batch.ids, 1.0)

        return run

    learners = {"on one core": lambda: weights @ weights, "asleep": lambda: time.sleep(0.01)}
    for name, learn in learners.items():
        jobs = {
            "ahead": loop(learn, lambda: replay.batches(DRAWN)),
            "in turn": loop(learn, lambda: replay.batches(DRAWN, prefetch=0)),
            "no draws": loop(learn, lambda: itertools.repeat(kept)),
        }
        ahead, in_turn, alone = (1e3 * t / draws for t in alternate(jobs, bool, 5).values())
        case = f"Cost of 512 Atari stacks to a learner {name}"
        yield Result(case, "ms", max(ahead - alone, 0), "no prefetching", in_turn - alone, 0.2)


def results(only: str = "") -> Iterator[Result]:
    for part in (speed, prefetch):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
