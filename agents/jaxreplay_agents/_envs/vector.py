"""The episodes under way in a Gymnasium vector environment, in any of its autoreset modes."""

import itertools
import json
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._envs.gym import require_autoreset_modes
from jaxreplay_agents._envs.spaces import actions_in, obs_example, to_agent, to_env


class Stepped(NamedTuple):
    steps: jxr.Step  # `next_obs` is the true one, from before any reset.
    real: np.ndarray  # False where the environment only reset.
    returns: np.ndarray  # Of the episodes that ended.


class VectorEpisodes:
    """Steps and resets `envs`. `memory` is a recurrent agent's, and is zeroed with each reset."""

    def __init__(self, envs: Any, seed: int, memory: Any) -> None:
        require_autoreset_modes()
        from gymnasium.vector import AutoresetMode

        # The attribute comes first: vector environments of one class share their `metadata`.
        stated = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", stated)).name
        self.envs, self.memory = envs, memory
        self.example = obs_example(envs.single_observation_space, "envs")
        self.actions = actions_in(envs.single_action_space, "envs")
        self._seeds = [seed + i for i in range(envs.num_envs)]  # Of each episode under way.
        self._taken: list[list[Any]] = [[] for _ in self._seeds]  # Its actions, without autoreset.
        self._totals = np.zeros(envs.num_envs)
        self._resetting = np.zeros(envs.num_envs, bool)
        self.obs = self._typed(envs.reset(seed=seed)[0])

    def step(self, actions: np.ndarray, memory: Any) -> Stepped:
        obs, rewards, terminated, truncated, info = self._send(actions)
        before, real = self.obs, ~self._resetting
        ended = real & (terminated | truncated)
        self.obs = next_obs = self._typed(obs)
        if self._mode == "NEXT_STEP":
            self._resetting = ended
        elif self._mode == "SAME_STEP":
            next_obs = self._typed(obs)
            for i in np.flatnonzero(ended):
                last = jax.tree.leaves(self._typed(info["final_obs"][i]))
                for rows, row in zip(jax.tree.leaves(next_obs), last, strict=True):
                    rows[i] = row
        else:
            for taken, action in zip(self._taken, actions.tolist(), strict=True):
                taken.append(action)
            self._begin_episodes(ended)
        totals = self._totals + np.where(real, rewards, 0)
        self._totals = np.where(ended, 0, totals)
        self.memory = None if memory is None else np.where((ended | ~real)[:, None], 0, memory)
        flags = np.array(terminated), np.array(truncated)
        steps = jxr.Step(before, actions, np.float32(rewards), next_obs, *flags)
        return Stepped(steps, real, totals[ended])

    def snapshot(self) -> dict[str, Any]:
        """An environment's own state cannot be saved, but the way to it can."""
        way = json.dumps({"seeds": self._seeds, "actions": self._taken})
        return {"way": way, "obs": self.obs, "totals": self._totals, "memory": self.memory}

    def restore(self, snapshot: dict[str, Any]) -> np.ndarray:
        """Plays a snapshot's episodes again, which needs autoreset to be disabled.

        Returns where that led elsewhere, so that a new episode began.
        """
        way = json.loads(snapshot["way"])
        self._seeds, self._taken = way["seeds"], way["actions"]
        lengths = np.array(list(map(len, self._taken)))
        ended, lost = np.ones(len(lengths), bool), np.zeros(len(lengths), bool)
        # Each starts so late that all arrive together, and until then takes any action.
        filler = next(itertools.chain(*self._taken), None)
        for left in range(lengths.max(), -1, -1):
            lost |= ended & (lengths > left)
            self._reset(ended | (lengths == left))
            if left:
                actions = [taken[-left] if len(taken) >= left else filler for taken in self._taken]
                obs, _, terminated, truncated, _ = self._send(actions)
                self.obs, ended = self._typed(obs), terminated | truncated
        for rows, saved in zip(*map(jax.tree.leaves, (self.obs, snapshot["obs"])), strict=True):
            lost |= (rows != saved).reshape(len(lost), -1).any(axis=1)
        self._begin_episodes(lost)
        self._totals, memory = np.where(lost, 0, snapshot["totals"]), snapshot["memory"]
        self.memory = None if memory is None else np.where(lost[:, None], 0, memory)
        return lost

    def _begin_episodes(self, where: np.ndarray) -> None:
        for i in np.flatnonzero(where):
            self._seeds[i], self._taken[i] = self._seeds[i] + len(where), []
        self._reset(where)

    def _reset(self, where: np.ndarray) -> None:
        if where.any():
            obs, _ = self.envs.reset(seed=self._seeds, options={"reset_mask": where})
            self.obs = self._typed(obs)

    def _send(self, actions: Any) -> Any:
        return self.envs.step(to_env(self.envs.single_action_space, actions))

    def _typed(self, obs: Any) -> Any:
        return to_agent(self.example, obs)
