"""Times batches of action chunks on camera frames, against n-step transitions of like history."""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np
from race import Result, alternate, show

import jaxreplay as jxr

STEPS = 2000
EPISODE_LENGTH = 200
FRAME = (240, 320, 3)
HISTORY = 2
HORIZON = 16
DRAWN = 32


def episode(rng: np.random.Generator) -> jxr.Step:
    frames = rng.integers(0, 256, (EPISODE_LENGTH + 1, *FRAME), np.uint8)
    state = rng.random((EPISODE_LENGTH + 1, 14), np.float32)
    return jxr.Step(
        obs={"camera": frames[:-1], "state": state[:-1]},
        action=state[1:],
        reward=np.zeros(EPISODE_LENGTH, np.float32),
        next_obs={"camera": frames[1:], "state": state[1:]},
        terminated=np.zeros(EPISODE_LENGTH, bool),
        truncated=np.arange(EPISODE_LENGTH) == EPISODE_LENGTH - 1,
    )


def sampler(
    view: jxr.NStep | jxr.Chunks, storage: jxr.HostStorage | jxr.DiskStorage
) -> Callable[..., jxr.Batch]:
    rng = np.random.default_rng(0)
    frame = {"camera": np.zeros(FRAME, np.uint8), "state": np.zeros(14)}
    example = jxr.Step(frame, np.zeros(14), 0.0, frame, False, False)
    replay = jxr.Stateful(jxr.TrajectoryBuffer(STEPS, view=view), example, storage=storage)
    for _ in range(STEPS // EPISODE_LENGTH):
        replay.add(episode(rng), env=0)
    return lambda _: replay.sample(DRAWN)


def results() -> Iterator[Result]:
    views: dict[str, jxr.NStep | jxr.Chunks] = {
        "NStep": jxr.NStep(history=HISTORY),
        "Chunks": jxr.Chunks(HORIZON, HISTORY),
        "Chunks with returns": jxr.Chunks(HORIZON, HISTORY, gamma=0.99),
    }
    for kind in ("HostStorage", "DiskStorage"):
        with tempfile.TemporaryDirectory() as folder:
            jobs = {}
            for name, view in views.items():
                on_disk = jxr.DiskStorage(f"{folder}/{name}")
                jobs[name] = sampler(view, on_disk if kind == "DiskStorage" else jxr.HostStorage())
            seconds = alternate(jobs, lambda turn: None, rounds=61)
        n_step = seconds.pop("NStep")
        for name, ours in seconds.items():
            yield Result(f"{name}, {kind}", "ms", ours * 1e3, "NStep", n_step * 1e3, limit=1.2)


if __name__ == "__main__":
    show(results())
