"""The episodes under way in a Gymnasium vector environment, in any of its autoreset modes."""

import itertools
import json
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import Memory, Observation
from jaxreplay_agents._envs.gym import require_autoreset_modes
from jaxreplay_agents._envs.spaces import actions_in, obs_example, to_agent, to_env

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv


class VectorStep(NamedTuple):
    """What one step of all environments gives."""

    steps: jxr.Step  # `next_obs` is the true one, from before any reset.
    real: np.ndarray  # bool[num_envs], false where the environment only reset
    returns: np.ndarray  # float64[ended], one for each episode that ended


class VectorEpisodes:
    """Steps and resets a vector environment.

    Attributes:
        envs: The vector environment.
        memory: A recurrent agent's memory, which is zeroed with each reset.
        example: The shapes and dtypes of one observation.
        actions: The action space of one environment.
        obs: The observations to act on next.
    """

    def __init__(self, envs: "VectorEnv", seed: int, memory: Memory) -> None:
        self._mode = _autoreset_mode(envs)
        self.envs = envs
        self.memory = memory
        self.example = obs_example(envs.single_observation_space, "envs")
        self.actions = actions_in(envs.single_action_space, "envs")
        # Without autoreset, each episode's seed and actions are kept, to play it again.
        self._seeds = [seed + i for i in range(envs.num_envs)]
        self._actions_taken: list[list[int | list[float]]] = [[] for _ in self._seeds]
        self._totals = np.zeros(envs.num_envs)
        # In the mode NEXT_STEP, this is true where the next step will only reset.
        self._will_reset = np.zeros(envs.num_envs, bool)
        obs, _ = envs.reset(seed=seed)
        self.obs = to_agent(self.example, obs)

    def step(self, actions: np.ndarray, memory: Memory) -> VectorStep:
        """Takes a step in each environment. `memory` is the agent's after choosing the actions."""
        obs_before = self.obs
        real = ~self._will_reset
        rewards, terminated, truncated, info = self._step_envs(actions)
        ended = real & (terminated | truncated)

        next_obs = self.obs
        if self._mode == "NEXT_STEP":
            self._will_reset = ended
        elif self._mode == "SAME_STEP":
            next_obs = self._obs_before_resets(ended, info)
        else:
            for taken, action in zip(self._actions_taken, actions.tolist(), strict=True):
                taken.append(action)
            self._begin_episodes(ended)

        totals = self._totals + np.where(real, rewards, 0)
        self._totals = np.where(ended, 0, totals)
        self.memory = _zeroed(memory, ended | ~real)
        steps = jxr.Step(
            obs=obs_before,
            action=actions,
            reward=np.float32(rewards),
            next_obs=next_obs,
            terminated=np.array(terminated),
            truncated=np.array(truncated),
        )
        return VectorStep(steps, real, totals[ended])

    def snapshot(self) -> dict[str, PyTree]:
        """Returns what `restore` needs. The names are keys in a run's checkpoint.

        An environment's own state cannot be saved, but the seed and actions that led to it can.
        """
        history = json.dumps({"seeds": self._seeds, "actions": self._actions_taken})
        return {"way": history, "obs": self.obs, "totals": self._totals, "memory": self.memory}

    def restore(self, snapshot: dict[str, PyTree]) -> np.ndarray:
        """Plays a snapshot's episodes again, which needs autoreset to be disabled.

        Returns where that led elsewhere, so that a new episode began.
        """
        history = json.loads(snapshot["way"])
        self._seeds = history["seeds"]
        self._actions_taken = history["actions"]
        diverged = self._play_again()
        fields = zip(jax.tree.leaves(self.obs), jax.tree.leaves(snapshot["obs"]), strict=True)
        for reached, saved in fields:
            diverged |= (reached != saved).reshape(len(diverged), -1).any(axis=1)
        self._begin_episodes(diverged)
        self._totals = np.where(diverged, 0, snapshot["totals"])
        self.memory = _zeroed(snapshot["memory"], diverged)
        return diverged

    def _play_again(self) -> np.ndarray:
        """Repeats each episode's actions from its seed. Returns where an episode ended on the way.

        All environments must step together. So each episode starts so late that all arrive at
        once, and until then its environment takes any action.
        """
        lengths = np.array([len(taken) for taken in self._actions_taken])
        any_action = next(itertools.chain(*self._actions_taken), 0)
        ended = np.ones(len(lengths), bool)
        ended_early = np.zeros(len(lengths), bool)
        for steps_left in range(lengths.max(), -1, -1):
            has_begun = lengths > steps_left
            ended_early |= ended & has_begun
            self._reset(ended | (lengths == steps_left))
            if steps_left:
                actions = [
                    taken[-steps_left] if len(taken) >= steps_left else any_action
                    for taken in self._actions_taken
                ]
                _, terminated, truncated, _ = self._step_envs(np.array(actions))
                ended = terminated | truncated
        return ended_early

    def _step_envs(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, PyTree]]:
        """Steps the environments, and sets `obs`. Returns the rest of what Gymnasium gives."""
        actions = to_env(self.envs.single_action_space, actions)
        obs, rewards, terminated, truncated, info = self.envs.step(actions)
        self.obs = to_agent(self.example, obs)
        return rewards, terminated, truncated, info

    def _obs_before_resets(self, ended: np.ndarray, info: dict[str, PyTree]) -> Observation:
        """Returns a copy of `obs`, with the last observation of each episode that has ended."""
        obs = to_agent(self.example, self.obs)
        for i in np.flatnonzero(ended):
            last = to_agent(self.example, info["final_obs"][i])
            for rows, row in zip(jax.tree.leaves(obs), jax.tree.leaves(last), strict=True):
                rows[i] = row
        return obs

    def _begin_episodes(self, where: np.ndarray) -> None:
        """Resets these environments, each with a seed that none has had."""
        for i in np.flatnonzero(where):
            self._seeds[i] += len(where)
            self._actions_taken[i] = []
        self._reset(where)

    def _reset(self, where: np.ndarray) -> None:
        if where.any():
            seeds = cast(Any, self._seeds)  # The base class's type has no list of seeds.
            obs, _ = self.envs.reset(seed=seeds, options={"reset_mask": where})
            self.obs = to_agent(self.example, obs)


def _autoreset_mode(envs: "VectorEnv") -> str:
    """Returns "NEXT_STEP", "SAME_STEP" or "DISABLED"."""
    require_autoreset_modes()
    from gymnasium.vector import AutoresetMode

    # The attribute comes first: vector environments of one class share their `metadata`.
    stated = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", stated)).name


def _zeroed(memory: Memory, where: np.ndarray) -> Memory:
    """Returns the memory, with zeros for these environments."""
    return None if memory is None else np.where(where[:, None], 0, memory)
