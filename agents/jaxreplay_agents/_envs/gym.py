"""Gymnasium's environments by name.

Gymnasium is imported where it is used, so that a run in JAX does not wait for it.
"""

import importlib
import sys
import warnings
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxreplay_agents._base.errors import InputError, suggest
from jaxreplay_agents._envs.catalog import jax_names
from jaxreplay_agents._envs.spaces import with_plain_actions, with_plain_observations

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import VectorEnv

_LONGEST_EPISODE = 10_000  # Where Gymnasium sets no limit, a good policy might never stop.
# A greedy policy that never serves would sit out Breakout's whole time limit, 27,000 steps.
_ATARI_EPSILON = 0.01
_ATARI_EXTRA = "Install it with: pip install ale-py opencv-python-headless"


def has_name(name: str) -> bool:
    """Returns whether an environment of this name is registered now."""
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


def refuse_to_import(name: str) -> None:
    """Raises if a name from a file would import a module. A file must never choose code to run."""
    module = name.rpartition(":")[0]
    if module not in ("", "gymnasium", *sys.modules):
        raise InputError(f"{name!r} imports a module. If you trust it, pass it as --env.")


def require_autoreset_modes() -> None:
    """Raises unless Gymnasium has the vector environments and wrappers that training needs."""
    import gymnasium

    if not hasattr(gymnasium.vector, "AutoresetMode"):
        raise InputError(
            "training in Gymnasium's environments needs Gymnasium 1.1 or later, but "
            f"{gymnasium.__version__} is installed."
        )


def open_env(name: str, *, frames: int | None, to_evaluate: bool = False) -> "Env":
    """Returns a new environment.

    With `frames`, it is as `train` sees it: Atari has so many frames stacked, and every space is
    adapted. Without, it is as a log of it was recorded.
    """
    import gymnasium

    if frames is not None:
        require_autoreset_modes()
    try:
        with warnings.catch_warnings():
            # An old version is the right one for a log that was recorded in it.
            warnings.filterwarnings("ignore", ".*is out of date")
            module = name.rpartition(":")[0]
            if module:  # Until it is imported, `is_atari` cannot tell.
                importlib.import_module(module)
            if is_atari(name):  # It has a time limit of its own, which no spec shows.
                return _open_atari(name, frames, _ATARI_EPSILON if to_evaluate else 0)
            env = gymnasium.make(name, disable_env_checker=True)
    except InputError:
        raise
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise InputError(f"Gymnasium cannot make {name}: {' '.join(str(error).split())}") from error
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, _LONGEST_EPISODE)
    if frames is None:
        return env
    return with_plain_actions(with_plain_observations(env))


def open_vector(name: str, count: int, *, frames: int) -> "VectorEnv":
    """Returns `count` new environments to train in.

    They have no autoreset, so that the loop seeds each episode, and can play it again to resume.
    """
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
    """Returns whether the name is that of a game of ale-py."""
    import gymnasium

    spec = gymnasium.registry.get(name.rpartition(":")[2])
    return spec is not None and "ale_py" in str(spec.entry_point)


def _open_atari(name: str, frames: int | None, epsilon: float) -> "Env":
    """Returns a game, which with `frames` has the usual preprocessing."""
    import gymnasium

    try:
        import ale_py
        import cv2  # noqa: F401 (the wrapper resizes with it)
    except ImportError as error:
        raise InputError(f"{name} needs {error.name}. {_ATARI_EXTRA}") from error
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # Else each game prints a banner.
    if frames is None:
        return _with_random_actions(gymnasium.make(name, disable_env_checker=True), epsilon)
    game = gymnasium.make(name, frameskip=1, disable_env_checker=True)
    env = _with_random_actions(gymnasium.wrappers.AtariPreprocessing(game), epsilon)
    return gymnasium.wrappers.FrameStackObservation(env, frames)


def _with_random_actions(env: "Env", epsilon: float) -> "Env":
    """Returns the environment, with each action replaced at random with probability `epsilon`."""
    import gymnasium

    num_actions = int(cast(gymnasium.spaces.Discrete, env.action_space).n)

    def replace_at_random(action: int) -> int | np.integer:
        random = env.np_random  # An episode's seed decides it.
        if epsilon and random.random() < epsilon:
            return random.integers(num_actions)
        return action

    return gymnasium.wrappers.TransformAction(env, replace_at_random, env.action_space)
