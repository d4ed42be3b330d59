"""Measures the memory that storages, saves and journals take, each in a process of its own.

This needs Linux, and 12 GB in TMPDIR.
"""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from race import Result, show

import jaxreplay as jxr

FRAME = np.zeros((84, 84), np.uint8)
GAMES = ["pong", "breakout", "seaquest", "space_invaders", "ms_pacman"]


def status(name: str) -> float:
    """Returns a field of /proc/self/status, in GB."""
    text = Path("/proc/self/status").read_text()
    return int(text.partition(f"{name}:")[2].split()[0]) * 1024 / 1e9


def rise(call: Callable[[], Any]) -> float:
    """Returns how far the resident memory peaks above its start during the call, in GB."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    jax.block_until_ready(call())
    return status("VmHWM") - before


def atari(folder: Path) -> Iterator[Result]:
    """Measures a compressed store of random play in five games, with the usual preprocessing."""
    from ale_py.vector_env import AtariVectorEnv

    envs = 8
    time = 100  # The steps in each add.
    total = 1_000_000
    rng = np.random.default_rng(0)
    example = jxr.Step(FRAME, 0, 0.0, FRAME, False, False)
    buffer = jxr.TrajectoryBuffer(total, num_envs=envs, view=jxr.NStep(history=4))
    before = status("VmRSS")
    replay = jxr.Stateful(buffer, example, storage=jxr.HostStorage(compress=True))
    for game in GAMES:
        env = AtariVectorEnv(game, num_envs=envs, stack_num=1)
        obs, _ = env.reset(seed=0)
        for _ in range(total // envs // time // len(GAMES)):
            steps = []
            for action in rng.integers(env.single_action_space.n, size=(time, envs)):
                after, reward, *ends, _ = env.step(action)
                steps.append(jxr.Step(obs[:, 0], action, reward, after[:, 0], *ends))
                obs = after
            replay.add(jax.tree.map(lambda *each: np.stack(each), *steps))
        env.close()
    assert replay.stats().added == total
    assert np.array_equal(replay.sample(1, by=jxr.Newest()).data.next_obs[0, -1], obs[-1, 0])
    used = status("VmRSS") - before
    plain = total * FRAME.nbytes / 1e9
    yield Result("A million Atari frames, compressed", "GB", used, "plain", plain, 1.5 / 7)


def capped(folder: Path) -> Iterator[Result]:
    """Fills, draws from, saves and loads a store, while RLIMIT_DATA caps the process."""
    cap = 2**30
    rows = np.random.default_rng(0).integers(256, size=(1000, 84, 84), dtype=np.uint8)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    capacity = math.ceil(4 * cap / rows.nbytes) * len(rows)
    replay = jxr.Stateful(
        jxr.prioritized(capacity), {"frame": FRAME, "row": 0}, storage=jxr.DiskStorage(folder / "d")
    )
    for _ in range(capacity // len(rows)):
        replay.add({"frame": rows, "row": np.arange(len(rows))})
    replay.save(folder / "saved")
    replay.load(folder / "saved")
    for _ in range(200):
        data = replay.sample(512).data
        assert np.array_equal(data["frame"], rows[np.asarray(data["row"])])
    stored = len(replay) * FRAME.nbytes
    yield Result(
        "A cap on memory that it works under", "GB", cap / 1e9, "DiskStorage", stored / 1e9, 0.25
    )


def streams(folder: Path, kind: str) -> Iterator[Result]:
    """Measures the saving and loading of 1 GB. A restore is not charged for its result."""
    buffer = jxr.prioritized(142_000)
    rng = np.random.default_rng(0)
    storage = {"host": jxr.HostStorage(), "disk": jxr.DiskStorage(folder / "d")}.get(kind)
    replay = jxr.Stateful(buffer, FRAME, storage=storage)
    size = buffer.nbytes(FRAME) / 1e9
    for _ in range(buffer.capacity // 1000):
        replay.add(rng.integers(256, size=(1000, 84, 84), dtype=np.uint8))
        len(replay)  # This waits for the add.
    if kind == "journal":
        state = jax.block_until_ready(replay.state)
        replay = None  # This frees its copy of the items.
        with jxr.Journal(folder / "journal") as journal:
            used = rise(lambda: journal.append(buffer, state))
        restoring = rise(lambda: jxr.Journal(folder / "journal").restore(buffer, FRAME))
        used = max(used, restoring - size)
        case = "a journal's append or restore"
    else:
        used = max(rise(lambda: replay.save(folder / "s")), rise(lambda: replay.load(folder / "s")))
        case = f"Stateful's save or load, {kind}"
    yield Result(f"Added memory of {case}", "GB", used, "the store", size, 0.25)


CASES = [
    *(["streams", kind] for kind in ("device", "host", "disk", "journal")),
    ["capped"],
    ["atari"],
]


def results(only: str = "") -> Iterator[Result]:
    if sys.platform != "linux":
        return
    for case in CASES:
        if only in " ".join(case):
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, __file__, "--in", folder, *case]
                output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
            yield from map(Result._make, json.loads(output))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        folder, name, *arguments = sys.argv[2:]
        measure = {"streams": streams, "capped": capped, "atari": atari}[name]
        print(json.dumps(list(measure(Path(folder), *arguments))))
    else:
        show(results(*sys.argv[1:]))
