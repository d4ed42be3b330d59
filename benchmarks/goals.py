"""Times the manual's recipe for OGBench's sampler against the same sampler in NumPy."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from race import Result, alternate, compiled_loop, job_of, show

import jaxreplay as jxr

EPISODE_LENGTH = 1000
STEPS = 1_000_000
OBS_SIZE = 29  # The sizes are those of OGBench's antmaze.
ACTION_SIZE = 8
DRAWN = 1024
BATCHES = 20  # In each turn.


class Keys(NamedTuple):
    """The keys of one turn."""

    stacked: jax.Array
    apart: list[jax.Array]


def recipe() -> Callable[..., Any]:
    """Returns `sample_with_goals`, as the manual has it."""
    page = Path(__file__).parent.parent / "docs" / "goals.md"
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    return names["sample_with_goals"]


class NumPySampler:
    """Keeps each observation once, and finds an episode's end by a search among all the ends."""

    def __init__(self, steps: jxr.Step, history: int) -> None:
        self.steps = steps
        self.history = history
        self.lasts = np.flatnonzero(steps.truncated)
        self.firsts = np.append(0, self.lasts[:-1] + 1)
        self.rng = np.random.default_rng(0)

    def obs_at(self, row: np.ndarray) -> np.ndarray:
        if self.history == 1:
            return self.steps.obs[row]
        first = self.firsts[np.searchsorted(self.lasts, row)]
        return self.steps.obs[
            np.maximum(row[:, None] + np.arange(1 - self.history, 1), first[:, None])
        ]

    def sample(self, n: int) -> Any:
        row = self.rng.integers(STEPS, size=n)
        last = self.lasts[np.searchsorted(self.lasts, row)]

        def goal(offset: np.ndarray, p_current: float, p_other: float) -> np.ndarray:
            kind = self.rng.random(n)
            own = np.where(kind < p_current, row, np.minimum(row + offset, last))
            other = self.rng.integers(STEPS, size=n) if p_other else own
            return np.where(kind < 1 - p_other, own, other)

        left = last - row
        value = goal(self.rng.geometric(1 - 0.99, n), 0.2, 0.3)
        actor = goal(np.round(left - self.rng.random(n) * (left - 1)).astype(int), 0.0, 0.0)
        subgoal = np.minimum(row + 25, last)
        next_obs = self.obs_at(np.minimum(row + 1, last))
        data = self.obs_at(row), self.steps.action[row], self.steps.reward[row], next_obs
        return data, [self.obs_at(rows) for rows in (value, actor, subgoal)], value == row


def logged_steps(lengths: np.ndarray) -> jxr.Step:
    rng = np.random.default_rng(0)
    obs = rng.random((STEPS + 1, OBS_SIZE), np.float32)
    action = rng.random((STEPS, ACTION_SIZE), np.float32)
    truncated = np.isin(np.arange(1, STEPS + 1), [*np.cumsum(lengths), STEPS])
    reward = np.zeros(STEPS, np.float32)
    return jxr.Step(obs[:-1], action, reward, obs[1:], np.zeros(STEPS, bool), truncated)


def times(steps: jxr.Step, history: int) -> dict[str, float]:
    """Returns the microseconds of a batch: ours in a compiled loop and by itself, and NumPy's."""
    capacity = STEPS + int(steps.truncated.sum())
    buffer = jxr.TrajectoryBuffer(capacity, view=jxr.NStep(history=history))
    state = buffer.add(buffer.init(jax.tree.map(lambda field: field[0], steps)), steps, env=0)
    sample = jax.jit(functools.partial(recipe(), buffer, n=DRAWN))
    theirs = NumPySampler(steps, history)

    def step(carry: Any, key: jax.Array) -> Any:
        state, _ = carry
        return state, sample(state, key)

    def call_ours(keys: Keys) -> None:
        for key in keys.apart:
            jax.block_until_ready(sample(state, key))

    def call_theirs(keys: Keys) -> None:
        for _ in keys.apart:
            theirs.sample(DRAWN)

    def keys_of(turn: int) -> Keys:
        stacked = jax.random.split(jax.random.key(turn), BATCHES)
        return Keys(stacked, list(stacked))

    carry = jax.tree.map(jnp.copy, state), sample(state, jax.random.key(0))
    run_loop = job_of(compiled_loop(step), carry)
    jobs = {"loop": lambda keys: run_loop(keys.stacked), "call": call_ours, "NumPy": call_theirs}
    seconds = alternate(jobs, keys_of, rounds=31)
    return {name: each / BATCHES * 1e6 for name, each in seconds.items()}


def results() -> Iterator[Result]:
    def result(case: str, ours: float, measured: dict[str, float], limit: float | None) -> Result:
        return Result(f"Goals for 1,024 rows{case}", "µs", ours, "NumPy", measured["NumPy"], limit)

    num_episodes = STEPS // EPISODE_LENGTH
    equal = logged_steps(np.full(num_episodes, EPISODE_LENGTH))
    plain = times(equal, history=1)
    yield result("", plain["loop"], plain, limit=0.5)
    yield result(", a call from Python for each", plain["call"], plain, limit=None)

    stacked = times(equal, history=3)
    yield result(", 3 stacked frames", stacked["loop"], stacked, limit=0.5)

    lengths = np.random.default_rng(0).integers(1, 2 * EPISODE_LENGTH, 2 * num_episodes)
    unequal = times(logged_steps(lengths), history=1)
    yield result(", episodes of 1 to 2,000 steps", unequal["loop"], unequal, limit=None)


if __name__ == "__main__":
    show(results())
