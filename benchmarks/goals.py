"""Times the manual's recipe for OGBench's sampler against the same sampler in NumPy."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from race import Result, alternate, show

import jaxreplay as jxr

EPISODE_LENGTH = 1000
STEPS = 1_000_000
OBS_SIZE = 29  # The sizes are those of OGBench's antmaze.
ACTION_SIZE = 8
DRAWN = 1024
CALLS = 20  # In each turn.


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

    def goal_rows(
        self,
        row: np.ndarray,
        last: np.ndarray,
        p_current: float,
        p_future: float,
        discount: float | None,
    ) -> np.ndarray:
        n = len(row)
        if discount is None:
            left = last - row
            ahead = np.round(left - self.rng.random(n) * (left - 1)).astype(int)
        else:
            ahead = self.rng.geometric(1 - discount, n)
        kind = self.rng.random(n)
        own = np.where(kind < p_current, row, np.minimum(row + ahead, last))
        return np.where(kind < p_current + p_future, own, self.rng.integers(STEPS, size=n))

    def sample(self, n: int) -> Any:
        row = self.rng.integers(STEPS, size=n)
        last = self.lasts[np.searchsorted(self.lasts, row)]
        value = self.goal_rows(row, last, 0.2, 0.5, discount=0.99)
        actor = self.goal_rows(row, last, 0.0, 1.0, discount=None)
        subgoal = np.minimum(row + 25, last)
        next_obs = self.obs_at(np.minimum(row + 1, last))
        data = self.obs_at(row), self.steps.action[row], self.steps.reward[row], next_obs
        return data, [self.obs_at(goal) for goal in (value, actor, subgoal)], value == row


def logged_steps(lengths: np.ndarray) -> jxr.Step:
    rng = np.random.default_rng(0)
    obs = rng.random((STEPS + 1, OBS_SIZE), np.float32)
    action = rng.random((STEPS, ACTION_SIZE), np.float32)
    truncated = np.isin(np.arange(1, STEPS + 1), [*np.cumsum(lengths), STEPS])
    reward = np.zeros(STEPS, np.float32)
    return jxr.Step(obs[:-1], action, reward, obs[1:], np.zeros(STEPS, bool), truncated)


def compare(case: str, steps: jxr.Step, history: int, limit: float | None) -> Result:
    buffer = jxr.TrajectoryBuffer(
        STEPS + int(steps.truncated.sum()), view=jxr.NStep(history=history)
    )
    state = buffer.add(buffer.init(jax.tree.map(lambda field: field[0], steps)), steps, env=0)
    sample_with_goals = recipe()
    ours = jax.jit(lambda state, key: sample_with_goals(buffer, state, key, DRAWN))
    theirs = NumPySampler(steps, history)

    def sample_ours(keys: list[jax.Array]) -> None:
        for key in keys:
            jax.block_until_ready(ours(state, key))

    def sample_theirs(keys: list[jax.Array]) -> None:
        for _ in keys:
            theirs.sample(DRAWN)

    def keys_of(turn: int) -> list[jax.Array]:
        return list(jax.random.split(jax.random.key(turn), CALLS))

    times = alternate({"ours": sample_ours, "theirs": sample_theirs}, keys_of, rounds=31)
    our_time, their_time = (seconds / CALLS * 1e6 for seconds in times.values())
    return Result(case, "µs", our_time, "NumPy", their_time, limit)


def results() -> Iterator[Result]:
    num_episodes = STEPS // EPISODE_LENGTH
    equal = logged_steps(np.full(num_episodes, EPISODE_LENGTH))
    yield compare("Goals for 1,024 rows, episodes of 1,000 steps", equal, history=1, limit=0.5)
    yield compare("Goals for 1,024 rows, 3 stacked frames", equal, history=3, limit=None)
    lengths = np.random.default_rng(0).integers(1, 2 * EPISODE_LENGTH, 2 * num_episodes)
    unequal = logged_steps(lengths)
    yield compare("Goals for 1,024 rows, episodes of up to 2,000 steps", unequal, 1, limit=None)


if __name__ == "__main__":
    show(results())
