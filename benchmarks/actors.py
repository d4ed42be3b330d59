"""Times an add with `env=` among 256 environments, against the same add with only one."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from race import Contender, Result, alternate, race, show

import jaxreplay as jxr

CAPACITY = 2**18
NUMS_ENVS = 256, 1
ADDS = 1024  # In each turn.
CHUNK = 128
OBS = np.zeros(17, np.float32)
STEP = jxr.Step(OBS, np.zeros(6, np.float32), 0.0, OBS, False, False)
FRAME = np.zeros((84, 84), np.uint8)

MakeBuffer = Callable[[int], jxr.TrajectoryBuffer | jxr.SequenceBuffer]


def trajectories(num_envs: int) -> jxr.TrajectoryBuffer:
    options: dict[str, Any] = {"view": jxr.NStep(3), "sampler": jxr.Prioritized()}
    return jxr.TrajectoryBuffer(CAPACITY, num_envs=num_envs, **options)


def sequences(num_envs: int) -> jxr.SequenceBuffer:
    return jxr.SequenceBuffer(CAPACITY, length=64, num_envs=num_envs)


def result(case: str, many: float, one: float) -> Result:
    return Result(f"add(env=) of 256, {case}", "µs", many, "one environment", one, limit=1.2)


def compiled(case: str, make_buffer: MakeBuffer) -> Result:
    """Times single steps in a compiled loop, each for a random environment."""

    def contender(num_envs: int) -> Contender:
        buffer = make_buffer(num_envs)

        def add(state: Any, number: jax.Array) -> Any:
            return buffer.add(state, STEP._replace(reward=number), env=number % num_envs)

        return Contender(add, buffer.init(STEP))

    def numbers(turn: int) -> jax.Array:
        return jax.random.randint(jax.random.key(turn), (16 * ADDS,), 0, 256)

    times = race({str(num_envs): contender(num_envs) for num_envs in NUMS_ENVS}, numbers)
    return result(case, *times.values())


def from_python(
    case: str, example: jxr.Step, steps: jxr.Step, storage: jxr.HostStorage | None = None
) -> Result:
    """Times a `Stateful`'s adds, with the work of carrying them out."""

    def job(num_envs: int) -> Callable[[np.ndarray], int]:
        replay = jxr.Stateful(trajectories(num_envs), example, storage=storage)

        def add_all(numbers: np.ndarray) -> int:
            for env in (numbers % num_envs).tolist():
                replay.add(steps, env=env)
            return len(replay)

        return add_all

    def numbers(turn: int) -> np.ndarray:
        return np.random.default_rng(turn).integers(256, size=ADDS)

    seconds = alternate({str(num_envs): job(num_envs) for num_envs in NUMS_ENVS}, numbers, 21)
    return result(case, *(each / ADDS * 1e6 for each in seconds.values()))


def results() -> Iterator[Result]:
    yield compiled("compiled, a step", trajectories)
    yield compiled("compiled, a record", sequences)
    yield from_python("Stateful, a step", STEP, STEP)
    chunk = jax.tree.map(lambda field: np.stack([field] * CHUNK), STEP)
    yield from_python(f"Stateful, {CHUNK} steps", STEP, chunk)
    with_frames = STEP._replace(obs=FRAME, next_obs=FRAME)
    yield from_python("HostStorage, a frame", with_frames, with_frames, jxr.HostStorage())


if __name__ == "__main__":
    show(results())
