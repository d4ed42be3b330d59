"""Gymnasium's environments by name, with their spaces in the forms that agents take.

Gymnasium is imported where it is used, so that a run in JAX does not wait for it.
"""

import contextlib
import importlib
import math
import warnings
from typing import Any

import jax
import numpy as np

from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._envs.catalog import jax_names, suggest

_LONGEST_EPISODE = 10_000  # Where Gymnasium sets no limit, a good policy might never stop.
_MOST_COMBINATIONS = 4096  # Of a MultiDiscrete's choices, each of which takes an output.
# A greedy policy that never serves would sit out Breakout's whole time limit, 27,000 steps.
_ATARI_EPSILON = 0.01
_ATARI_EXTRA = "Install it with: pip install ale-py opencv-python-headless"


def has_name(name: str) -> bool:
    import gymnasium

    return name in gymnasium.registry


def require_name(name: str) -> None:
    """Raises unless Gymnasium has this name, or a module before its colon may register it."""
    import gymnasium

    if has_name(name) or ":" in name:
        return
    try:
        import ale_py  # noqa: F401 (it registers its games)
    except ImportError as error:
        if name.startswith("ALE/") or "NoFrameskip" in name:
            raise InputError(f"{name} needs ale-py. {_ATARI_EXTRA}") from error
    if name not in gymnasium.registry:
        known = [*jax_names(), *gymnasium.registry]
        hint = suggest(name, known) or "For your own, pass MODULE:NAME."
        if not any(each.endswith("-MinAtar") for each in known):
            hint += " Those of gymnax need: pip install 'gymnax>=1.1'"
        raise InputError(f"there is no environment {name!r}. {hint}")


def require_autoreset_modes() -> None:
    """Raises unless Gymnasium has the vector environments and wrappers that training needs."""
    import gymnasium

    if not hasattr(gymnasium.vector, "AutoresetMode"):
        raise InputError(
            "training in Gymnasium's environments needs Gymnasium 1.1 or later, but "
            f"{gymnasium.__version__} is installed."
        )


def open_env(name: str, *, frames: int | None, to_evaluate: bool = False) -> Any:
    """With `frames`, as `train` sees it: Atari has so many stacked, and every space is adapted.

    Without, it is as a log of it was recorded.
    """
    import gymnasium

    if frames is not None:
        require_autoreset_modes()
    try:
        with warnings.catch_warnings():
            # An old version is the right one for a log that was recorded in it.
            warnings.filterwarnings("ignore", ".*is out of date")
            if module := name.rpartition(":")[0]:  # Until then, `is_atari` cannot tell.
                importlib.import_module(module)
            if frames is not None and is_atari(name):
                return _open_atari(name, frames, _ATARI_EPSILON if to_evaluate else 0)
            env = gymnasium.make(name, disable_env_checker=True)
    except InputError:
        raise
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {' '.join(str(error).split())}") from error
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _LONGEST_EPISODE)
    return env if frames is None else _with_plain_actions(_with_plain_observations(env))


def open_vector(name: str, count: int, *, frames: int) -> Any:
    """Without autoreset, so that the loop seeds each episode, and can play it again to resume."""
    import gymnasium

    require_autoreset_modes()
    return gymnasium.vector.SyncVectorEnv(
        [lambda: open_env(name, frames=frames)] * count,
        autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED,
    )


def time_limit(name: str) -> int | None:
    """Returns the most steps of an episode, if Gymnasium sets a limit."""
    import gymnasium

    spec = gymnasium.registry.get(name.rpartition(":")[2])
    return None if spec is None else spec.max_episode_steps


def is_atari(name: str) -> bool:
    import gymnasium

    spec = gymnasium.registry.get(name.rpartition(":")[2])
    return spec is not None and "ale_py" in str(spec.entry_point)


def _open_atari(name: str, frames: int, epsilon: float) -> Any:
    import gymnasium

    try:
        import ale_py
        import cv2  # noqa: F401 (the wrapper resizes with it)
    except ImportError as error:
        raise InputError(f"{name} needs {error.name}. {_ATARI_EXTRA}") from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # Else each game prints a banner.
    game = gymnasium.make(name, frameskip=1, disable_env_checker=True)
    actions: Any = game.action_space

    def slip(action: int) -> int:
        random = game.np_random  # An episode's seed decides it.
        return random.integers(actions.n) if epsilon and random.random() < epsilon else action

    env: Any = gymnasium.wrappers.AtariPreprocessing(game)
    env = gymnasium.wrappers.TransformAction(env, slip, actions)
    return gymnasium.wrappers.FrameStackObservation(env, frames)


def _with_plain_observations(env: Any) -> Any:
    """A `Dict` stays a dict and a `Box` an array. Any other space becomes a one-hot vector."""
    from gymnasium import spaces, wrappers

    def plain(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({name: plain(each) for name, each in space.items()})
        if isinstance(space, spaces.Box) or not space.is_np_flattenable:
            return space
        return spaces.flatten_space(space)

    def convert(space: Any, obs: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {name: convert(each, obs[name]) for name, each in space.items()}
        return obs if isinstance(space, spaces.Box) else spaces.flatten(space, obs)

    space = env.observation_space
    return wrappers.TransformObservation(env, lambda obs: convert(space, obs), plain(space))


def _with_plain_actions(env: Any) -> Any:
    """A `Box` becomes a vector, and each combination of discrete choices gets a number from 0."""
    from gymnasium import spaces, wrappers

    space: Any = env.action_space
    if isinstance(space, spaces.Box):
        flat = spaces.flatten_space(space)
        return wrappers.TransformAction(env, lambda action: spaces.unflatten(space, action), flat)
    if isinstance(space, spaces.Discrete):
        first, count = int(space.start), int(space.n)
        return wrappers.TransformAction(env, lambda number: first + number, spaces.Discrete(count))
    if isinstance(space, spaces.MultiBinary):
        sizes, start = np.full(space.shape, 2), np.zeros(space.shape, int)
    elif isinstance(space, spaces.MultiDiscrete):
        sizes, start = space.nvec, space.start
    else:
        return env
    if (count := math.prod(sizes.ravel().tolist())) > _MOST_COMBINATIONS:
        return env

    def combination(number: int) -> np.ndarray:
        parts = np.reshape(np.unravel_index(number, sizes.ravel()), sizes.shape)
        return (start + parts).astype(space.dtype)

    return wrappers.TransformAction(env, combination, spaces.Discrete(count))


def obs_example(space: Any, name: str) -> Any:
    """The shapes and dtypes of an observation, as JAX holds it."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: obs_example(each, name) for key, each in space.items()}
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"{name} observes a {type(space).__name__}, but the agents need a Box or a Dict of "
            f"them."
        )
    return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))


def actions_in(space: Any, name: str) -> Actions:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Choices(int(space.n))
    if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.is_bounded():
        return Bounds.of(space.low, space.high)
    raise InputError(
        f"{name} acts in {' '.join(str(space).split()):.80}, but the agents need a Discrete from "
        f"0, or a bounded Box with one axis."
    )


def describe(name: str, *, frames: int | None) -> tuple[Any, Actions]:
    """An example of its observations, and its action space."""
    require_name(name)
    with contextlib.closing(open_env(name, frames=frames)) as env:
        return obs_example(env.observation_space, name), actions_in(env.action_space, name)
