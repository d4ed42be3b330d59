"""Records what happens in a Gymnasium environment into a `Stateful`."""

import math
from typing import Any, TypeGuard

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

import jaxreplay as jxr
from jaxreplay._backend.versions import require
from jaxreplay.interop._types import PyTree

__all__ = ["Recorder", "example"]

# These types depend on the environment, and on whether it is a single one or a vector.
_Env = gymnasium.Env | gymnasium.vector.VectorEnv
_PerEnv = Any  # This is a scalar, or an array with a value for each environment of a vector.
_Info = Any  # This is a dict, or under `DictInfoToList` a list with a dict for each environment.
_StepResult = tuple[PyTree, _PerEnv, _PerEnv, _PerEnv, _Info]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_WRAPPERS_THAT_KEEP_OBSERVATIONS = (
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    gymnasium.wrappers.NormalizeReward,
    gymnasium.wrappers.OrderEnforcing,
    gymnasium.wrappers.PassiveEnvChecker,
    gymnasium.wrappers.RecordEpisodeStatistics,
    gymnasium.wrappers.TimeLimit,
)
_FINAL_OBS_SKIPS_WRAPPERS = (
    "The environment resets in the step that ends an episode, and its last observation then skips "
    "the wrappers around it. Move those that may change observations inside the autoreset, or "
    "outside the Recorder."
)


def example(env: _Env) -> jxr.Step:
    """Returns a `Step` of zeros for the spaces of an environment, or of one of a vector's.

    A `Dict` space gives a dict, and a `Tuple` a tuple.

    >>> import gymnasium as gym
    >>> example(gym.make("CartPole-v1")).obs.shape
    (4,)
    """
    obs_space, action_space = _single_spaces(env)
    obs = _zeros(obs_space)
    action = _zeros(action_space)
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

    env: Any  # Gymnasium's wrapper sets this, and the two kinds of wrapper give it other types.

    def __new__(cls, env: _Env, replay: jxr.Stateful, *, source: int = 0) -> "Recorder":
        # Gymnasium's single and vector wrappers have no base class in common.
        return object.__new__(_VectorRecorder if _is_vector(env) else _SingleRecorder)

    def __getnewargs__(self) -> tuple[_Env, jxr.Stateful]:
        """Returns the arguments that `copy` and `pickle` must pass to `__new__`."""
        return self.env, self.replay

    def __init__(self, env: _Env, replay: jxr.Stateful, *, source: int = 0) -> None:
        if not isinstance(replay, jxr.Stateful):
            raise ValueError(f"replay must be a jxr.Stateful, but is {replay!r}.")
        # These are the spaces of one environment, even in a vector.
        self._obs_space_of_one, self._action_space_of_one = _single_spaces(env)
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper, in a subclass.
        self.replay = replay
        self._source = source
        self._shape = (env.num_envs,) if _is_vector(env) else ()
        self._keeps_order = _keeps_order(replay, source, num_envs=math.prod(self._shape))

        self._obs: PyTree = None  # The latest observation, which is None until `reset`.
        # This is true where the next step is no transition from `_obs`, unless `reset` comes first.
        self._skip_next = np.zeros(self._shape, bool)
        # This is true where the last stored step did not end its episode. At first, `replay` may
        # hold such a step for any environment.
        self._unfinished = np.ones(self._shape, bool)

    def reset(
        self, *, seed: int | list[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, _Info]:
        """Ends the episodes of the environments that it resets, and returns what `env` does."""
        mask = self._reset_mask(options)  # A vector environment removes it from the options.
        obs, info = self.env.reset(seed=seed, options=options)
        self._end_episodes(mask)
        self._obs = _copy(self._obs_space_of_one, obs)
        self._skip_next = self._skip_next & ~mask
        return obs, info

    def step(self, action: PyTree) -> _StepResult:
        """Adds the step to `replay` unless it only resets, and returns what `env` does."""
        if self._obs is None:
            raise gymnasium.error.ResetNeeded("Call reset on the Recorder before its first step.")
        self._end_episodes(self._skip_next)
        try:
            return self._step_and_add(action)
        except BaseException:
            # Some environments may have moved on unseen, so the next step starts from the unknown.
            self._skip_next = np.ones(self._shape, bool)
            self._unfinished = np.ones(self._shape, bool)
            raise

    def close(self, **options: object) -> None:
        """Ends the episodes under way, and closes `env`. `replay` stays open."""
        if self._obs is not None:
            self._end_episodes(np.ones(self._shape, bool))
            self._obs = None
        self.env.close(**options)

    def _step_and_add(self, action: PyTree) -> _StepResult:
        # An environment may change the action in place, and reuse the arrays that it returns.
        stored_action = _copy(self._action_space_of_one, action)
        result = self.env.step(action)
        new_obs, reward, terminated, truncated, info = result
        terminated = np.array(terminated, bool)
        truncated = np.array(truncated, bool)
        ended = terminated | truncated
        is_transition = ~self._skip_next

        obs = self._obs
        self._obs = _copy(self._obs_space_of_one, new_obs)
        next_obs = self._obs_before_reset(ended, info) if ended.any() else None
        if next_obs is None:  # Those that ended have not been reset, so their next step does that.
            next_obs = self._obs
            self._skip_next = ended
        else:
            self._skip_next = np.zeros(self._shape, bool)
        self._unfinished = is_transition & ~ended
        step = jxr.Step(obs, stored_action, reward, next_obs, terminated, truncated)
        self.replay.add(step, mask=is_transition, source=self._source)
        return result

    def _reset_mask(self, options: dict[str, Any] | None) -> np.ndarray:
        """Returns which environments a `reset` with these options resets."""
        return np.ones(self._shape, bool)

    def _obs_before_reset(self, ended: np.ndarray, info: _Info) -> PyTree | None:
        """Returns the true observations if this step has also reset those that ended, else None."""
        raise NotImplementedError

    def _end_episodes(self, mask: np.ndarray) -> None:
        """Ends, in `replay`, the unfinished episodes of the environments in `mask`."""
        to_end = mask & self._unfinished
        if self._keeps_order and to_end.any():
            self.replay.end_episodes(np.ravel(to_end), source=self._source)
        self._unfinished = self._unfinished & ~mask


class _SingleRecorder(Recorder, gymnasium.Wrapper):
    """The `Recorder` of a single environment."""

    def _obs_before_reset(self, ended: np.ndarray, info: _Info) -> PyTree | None:
        # Some reset in the same step, such as the `AutoResetWrapper` before Gymnasium 1.0.
        final_obs = info.get("final_obs", info.get("final_observation"))
        if final_obs is None:
            return None
        # The outermost wrapper that may change observations must be the one that resets.
        wrapper = self.env
        while isinstance(wrapper, _WRAPPERS_THAT_KEEP_OBSERVATIONS):
            wrapper = wrapper.env
        if isinstance(wrapper, gymnasium.Wrapper) and type(wrapper).__name__ != "AutoResetWrapper":
            raise ValueError(_FINAL_OBS_SKIPS_WRAPPERS)
        return _copy(self._obs_space_of_one, final_obs)


# Before Gymnasium 1.0 there is no such class, and `_single_spaces` refuses vector environments.
_VectorWrapper: Any = getattr(gymnasium.vector, "VectorWrapper", object)


class _VectorRecorder(Recorder, _VectorWrapper):
    """The `Recorder` of a vector environment."""

    def _reset_mask(self, options: dict[str, Any] | None) -> np.ndarray:
        if options and "reset_mask" in options:
            return np.array(options["reset_mask"], bool)
        return super()._reset_mask(options)

    def _obs_before_reset(self, ended: np.ndarray, info: _Info) -> PyTree | None:
        if not self._resets_in_same_step():
            return None
        if self._has_changed_observations():
            raise ValueError(_FINAL_OBS_SKIPS_WRAPPERS)
        obs = _copy(self._obs_space_of_one, self._obs)
        for env in np.flatnonzero(ended):
            # `DictInfoToList` gives each environment its own dict.
            final_obs = info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
            fields = jax.tree.leaves(_copy(self._obs_space_of_one, final_obs))
            for rows, field in zip(jax.tree.leaves(obs), fields, strict=True):
                rows[env] = field
        return obs

    def _has_changed_observations(self) -> bool:
        """Returns whether a wrapper has changed the observations that the vector itself gave."""
        vector = self.env.unwrapped
        # `SyncVectorEnv` and `AsyncVectorEnv` both keep them, under one of these names.
        original = getattr(vector, "_observations", getattr(vector, "observations", None))
        if original is None:
            return False
        if self._obs_space_of_one != vector.single_observation_space:
            return True
        original_fields = jax.tree.leaves(_copy(self._obs_space_of_one, original))
        pairs = zip(jax.tree.leaves(self._obs), original_fields, strict=True)
        return any(seen.tobytes() != given.tobytes() for seen, given in pairs)

    def _resets_in_same_step(self) -> bool:
        modes = gymnasium.vector.AutoresetMode
        # The attribute comes first, since vector environments of one class share their `metadata`.
        mode_in_metadata = self.env.metadata.get("autoreset_mode", modes.NEXT_STEP)
        mode = getattr(self.env.unwrapped, "autoreset_mode", mode_in_metadata)
        return modes(mode) == modes.SAME_STEP


def _is_vector(env: object) -> TypeGuard[gymnasium.vector.VectorEnv]:
    """Returns whether `env` is a vector environment, or a wrapper around one."""
    return hasattr(getattr(env, "unwrapped", None), "single_action_space")


def _single_spaces(env: _Env) -> tuple[gymnasium.Space, gymnasium.Space]:
    """Returns the observation space and the action space of one environment."""
    if _is_vector(env):
        require(gymnasium, "1.1", "Recording a vector environment")
        return env.single_observation_space, env.single_action_space
    if not isinstance(env, gymnasium.Env):
        raise ValueError(f"env must be a Gymnasium environment, but is {env!r}.")
    return env.observation_space, env.action_space


def _keeps_order(replay: jxr.Stateful, source: int, num_envs: int) -> bool:
    """Returns whether the buffer keeps steps in order. Raises if it has another `num_envs`."""
    buffers = replay.buffer.buffers if isinstance(replay.buffer, jxr.Mixed) else [replay.buffer]
    if source not in range(len(buffers)):
        raise ValueError(f"source must be from 0 to {len(buffers) - 1}, but is {source!r}.")
    buffer = buffers[source]
    if not isinstance(buffer, jxr.TrajectoryBuffer | jxr.SequenceBuffer):
        return False
    if buffer.num_envs != num_envs:
        raise ValueError(f"The buffer has num_envs={buffer.num_envs}, but env has {num_envs}.")
    return True


def _zeros(space: gymnasium.Space) -> PyTree:
    """Returns arrays of zeros for a space, and raises if it has no fixed array form."""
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


def _copy(space: gymnasium.Space, value: PyTree) -> PyTree:
    """Returns new arrays with the values, in the containers that `_zeros` has for the space."""
    if isinstance(space, spaces.Dict):
        return {name: _copy(part, value[name]) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_copy(part, item) for part, item in zip(space.spaces, value, strict=True))
    return np.array(value)
