"""Records what happens in a Gymnasium environment into a `Stateful`."""

from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

import jaxreplay as jxr
from jaxreplay._backend.versions import require

__all__ = ["Recorder", "example"]

PyTree = Any

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_KEEP_OBSERVATIONS = (
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)
_UNWRAPPED_FINAL_OBS = (
    "The environment resets in the step that ends an episode, and its last observation then skips "
    "the wrappers around it. Move those that may change observations inside the autoreset, or "
    "outside the Recorder."
)


def example(env: Any) -> jxr.Step:
    """Returns a `Step` of zeros for the spaces of an environment, or of one of a vector's.

    A `Dict` space gives a dict, and a `Tuple` a tuple.

    >>> import gymnasium as gym
    >>> example(gym.make("CartPole-v1")).obs.shape
    (4,)
    """
    obs, action = map(_zeros, _single_spaces(env))
    return jxr.Step(obs, action, np.float32(0), obs, terminated=False, truncated=False)


class Recorder:
    """Wraps a single or vector environment, and adds each true transition to `replay` as a `Step`.

    It works in any autoreset mode: a step that only resets is left out, and `next_obs` is the
    observation from before any reset. `reset` and `close` end the episodes that are under way.
    What the environment takes and returns is unchanged. A vector one needs Gymnasium 1.1 or later.

    Args:
        replay: A `Stateful` that was made with `example(env)`. A trajectory or sequence buffer must
            have as many `num_envs` as `env`.
        source: The buffer of a `Mixed` that gets the steps.

    >>> import gymnasium as gym
    >>> env = gym.make("CartPole-v1")
    >>> replay = jxr.Stateful(jxr.TrajectoryBuffer(100), example(env))
    >>> env = Recorder(env, replay)
    >>> _ = env.reset(seed=0), env.step(0), env.step(1)
    >>> replay.contents().trim().data.action.tolist()
    [0, 1]
    """

    env: Any

    def __new__(cls, env: Any, replay: jxr.Stateful, *, source: int = 0) -> "Recorder":
        # Gymnasium's single and vector wrappers have no base class in common.
        return object.__new__(_VectorRecorder if _is_vector(env) else _SingleRecorder)

    def __getnewargs__(self) -> tuple[Any, jxr.Stateful]:
        return self.env, self.replay

    def __init__(self, env: Any, replay: jxr.Stateful, *, source: int = 0) -> None:
        if not isinstance(replay, jxr.Stateful):
            raise ValueError(f"replay must be a jxr.Stateful, but is {replay!r}.")
        self._spaces = _single_spaces(env)
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper, in a subclass.
        self.replay = replay
        self._source = source
        self._shape = (env.num_envs,) if _is_vector(env) else ()
        self._has_streams = _has_streams(replay, source, envs=int(np.prod(self._shape)))
        self._obs: PyTree = None
        # Where the next step is no transition from `_obs`, unless `reset` comes first.
        self._skip = np.zeros(self._shape, bool)
        # Where the last stored step did not end its episode. At first, `replay` may hold any such.
        self._unfinished = np.ones(self._shape, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        """Ends the episodes of the environments that it resets, and returns what `env` does."""
        mask = self._reset_mask(options)  # A vector environment removes it from the options.
        obs, info = self.env.reset(seed=seed, options=options)
        self._end_episodes(mask)
        self._obs = _copy(self._spaces[0], obs)
        self._skip = self._skip & ~mask
        return obs, info

    def step(self, action: Any) -> Any:
        """Adds the step to `replay` unless it only resets, and returns what `env` does."""
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("Call reset on the Recorder before its first step.")
        self._end_episodes(self._skip)
        try:
            return self._step_and_add(action)
        except BaseException:
            # Some environments may have moved on unseen, so the next step starts from the unknown.
            self._skip = self._unfinished = np.ones(self._shape, bool)
            raise

    def close(self, **options: Any) -> None:
        """Ends the episodes under way, and closes `env`. `replay` stays open."""
        if self._obs is not None:
            self._end_episodes(np.ones(self._shape, bool))
            self._obs = None
        self.env.close(**options)

    def _step_and_add(self, action: Any) -> Any:
        # An environment may change the action in place, and reuse the arrays that it returns.
        taken = _copy(self._spaces[1], action)
        result = self.env.step(action)
        obs, reward, terminated, truncated, info = result
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        is_real = ~self._skip

        before = self._obs
        self._obs = _copy(self._spaces[0], obs)
        next_obs = self._obs_before_reset(ended, info) if ended.any() else None
        if next_obs is None:
            next_obs = self._obs
            self._skip = ended
        else:
            self._skip = np.zeros(self._shape, bool)
        self._unfinished = is_real & ~ended
        step = jxr.Step(before, taken, reward, next_obs, terminated, truncated)
        self.replay.add(step, mask=is_real, source=self._source)
        return result

    def _reset_mask(self, options: dict[str, Any] | None) -> np.ndarray:
        return np.ones(self._shape, bool)

    def _obs_before_reset(self, ended: np.ndarray, info: Any) -> PyTree | None:
        """Returns the true observations if this step has also reset those that ended, else None."""
        raise NotImplementedError

    def _end_episodes(self, mask: np.ndarray) -> None:
        to_cut = mask & self._unfinished
        if self._has_streams and to_cut.any():
            self.replay.end_episodes(np.ravel(to_cut), source=self._source)
        self._unfinished = self._unfinished & ~mask


class _SingleRecorder(Recorder, gymnasium.Wrapper):
    def _obs_before_reset(self, ended: np.ndarray, info: Any) -> PyTree | None:
        # Some reset in the same step, such as the `AutoResetWrapper` before Gymnasium 1.0.
        last = info.get("final_obs", info.get("final_observation"))
        if last is None:
            return None
        wrapper = self.env
        while isinstance(wrapper, _KEEP_OBSERVATIONS):
            wrapper = wrapper.env
        if isinstance(wrapper, gymnasium.Wrapper) and type(wrapper).__name__ != "AutoResetWrapper":
            raise ValueError(_UNWRAPPED_FINAL_OBS)
        return _copy(self._spaces[0], last)


# Before Gymnasium 1.0 there is no such class, and `_single_spaces` refuses vector environments.
_VectorWrapper: Any = getattr(gymnasium.vector, "VectorWrapper", object)


class _VectorRecorder(Recorder, _VectorWrapper):
    def _reset_mask(self, options: dict[str, Any] | None) -> np.ndarray:
        if options and "reset_mask" in options:
            return np.array(options["reset_mask"], bool)
        return super()._reset_mask(options)

    def _obs_before_reset(self, ended: np.ndarray, info: Any) -> PyTree | None:
        if not self._resets_in_same_step():
            return None
        if self._has_changed_observations():
            raise ValueError(_UNWRAPPED_FINAL_OBS)
        obs = _copy(self._spaces[0], self._obs)
        for env in np.flatnonzero(ended):
            # `DictInfoToList` gives each environment its own dict.
            last = info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
            fields = jax.tree.leaves(_copy(self._spaces[0], last))
            for rows, field in zip(jax.tree.leaves(obs), fields, strict=True):
                rows[env] = field
        return obs

    def _has_changed_observations(self) -> bool:
        """Compares with those that `SyncVectorEnv` or `AsyncVectorEnv` gave, which both keep."""
        base = self.env.unwrapped
        given = getattr(base, "_observations", getattr(base, "observations", None))
        if given is None:
            return False
        if self._spaces[0] != base.single_observation_space:
            return True
        fields = map(jax.tree.leaves, (self._obs, _copy(self._spaces[0], given)))
        return any(ours.tobytes() != theirs.tobytes() for ours, theirs in zip(*fields, strict=True))

    def _resets_in_same_step(self) -> bool:
        modes = gymnasium.vector.AutoresetMode
        # The attribute comes first, since vector environments of one class share their `metadata`.
        stated = self.env.metadata.get("autoreset_mode", modes.NEXT_STEP)
        return modes(getattr(self.env.unwrapped, "autoreset_mode", stated)) == modes.SAME_STEP


def _is_vector(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", None), "single_action_space")


def _single_spaces(env: Any) -> tuple[Any, Any]:
    """Returns the observation space and the action space of one environment."""
    if _is_vector(env):
        require(gymnasium, "1.1", "Recording a vector environment")
        return env.single_observation_space, env.single_action_space
    if not isinstance(env, gymnasium.Env):
        raise ValueError(f"env must be a Gymnasium environment, but is {env!r}.")
    return env.observation_space, env.action_space


def _has_streams(replay: jxr.Stateful, source: int, envs: int) -> bool:
    """Returns whether the buffer keeps steps in order. Raises if it does for other than `envs`."""
    buffers = replay.buffer.buffers if isinstance(replay.buffer, jxr.Mixed) else [replay.buffer]
    if source not in range(len(buffers)):
        raise ValueError(f"source must be from 0 to {len(buffers) - 1}, but is {source!r}.")
    buffer = buffers[source]
    if not isinstance(buffer, jxr.TrajectoryBuffer | jxr.SequenceBuffer):
        return False
    if buffer.num_envs != envs:
        raise ValueError(f"The buffer has num_envs={buffer.num_envs}, but env has {envs}.")
    return True


def _zeros(space: Any) -> PyTree:
    if isinstance(space, spaces.Dict):
        return {name: _zeros(part) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_zeros, space.spaces))
    if not isinstance(space, _ARRAY_SPACES):
        raise ValueError(
            f"A {type(space).__name__} space has no fixed array form, so it cannot be stored. "
            "Wrap the environment to leave it out, or to turn it into a Box."
        )
    return np.zeros(space.shape or (), space.dtype)


def _copy(space: Any, value: Any) -> PyTree:
    """Returns new arrays with the values, in the containers that `_zeros` has for the space."""
    if isinstance(space, spaces.Dict):
        return {name: _copy(part, value[name]) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_copy(*pair) for pair in zip(space.spaces, value, strict=True))
    return np.array(value)
