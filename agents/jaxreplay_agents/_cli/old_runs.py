"""The migration of checkpoints whose note has no version: those of runs by earlier releases."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Actions, Choices
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._cli.settings import Settings, settings_of
from jaxreplay_agents._learners.agent import Recipe
from jaxreplay_agents._training.curve import Best, Point

# Two of a record's flags. Their names are the same in every version.
LOG, HOSTED = "a log with checksum", "its environments in Gymnasium:"
# How such a run read a robot's log.
ROBOT_READING: dict[str, Any] = {"low": (0, -1), "high": (1, 1), "is_reset": lambda *_: False}

_CHANNELS_FIRST = "channel-first images"
_FIGURES = ("greedy_return", "training_return", "loss")
_VECTOR, _SMALL_IMAGE = (1,), (8, 8, 1)
# What such a run did where there now is a setting.
_IMPLIED: Settings = {
    "image_axes": [3],
    "widen_support": False,
    "actor_follows_mean": False,
    "holdout": 0.0,
}


def record_fields(note: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the fields of a `Record`. Its settings need `completed`."""
    unless_recorded = {"--seed": 0, "--devices": 1, "--init": None, HOSTED: False, LOG: None}
    flags = unless_recorded | note["settings"]
    arguments = {name: flags.get(f"--{name}") for name in ("env", "agent", "seeds", "devices")}
    if flags.get(LOG):
        name = "files" if flags["the command"] == "offline" else "offline_data"
        with contextlib.suppress(OSError, ValueError, KeyError):  # Then the user names them.
            arguments[name] = json.loads((folder / "summary.json").read_bytes())["log"]["files"]
    return {
        "arguments": arguments,
        "flags": flags,
        "settings": note.get("hyperparameters", {}),
        "version": 1,
        "done": note.get("done", 0),
        "finished": note["finished"],
        "points": note["points"],
    }


def completed(
    recorded: Settings,
    flags: dict[str, Any],
    make_recipe: Callable[[Shape, Any], Recipe],
    obs_shape: Shape,
    actions: Actions,
) -> Settings:
    """Returns every setting of the run. The first release recorded none, and had few to choose."""
    online = flags["the command"] == "train"
    is_image = isinstance(obs_shape, tuple) and len(obs_shape) == 3 and min(obs_shape[:2]) >= 3
    channels_first = flags.get(_CHANNELS_FIRST, False)
    convolved = not recorded and isinstance(actions, Choices) and (is_image or channels_first)
    recipe = make_recipe(_SMALL_IMAGE if convolved else _VECTOR, actions)
    defaults = settings_of(recipe, online=online)

    steps = flags["--steps"]
    implied = _IMPLIED | {
        "steps": steps,
        "capacity": min(recipe.capacity, steps),
        "warmup_steps": min(recipe.warmup_steps, steps // 10),
        "replay": flags.get("--replay"),
        "n_step": flags.get("--n-step"),
    }
    if convolved:
        implied["channels_first"] = channels_first
    if not online:
        implied["learning_rate"] = 3e-3
    settings = defaults | {name: implied[name] for name in implied if name in defaults} | recorded
    return json.loads(json.dumps(settings))


def load_points(path: Path, count: int, params: Any) -> tuple[list[Point], Best | None]:
    """Returns the curve and its best parameters. These checkpoints hold those of every point."""
    if not count:
        return [], None
    seeds = len(jax.tree.leaves(params)[0])
    like = {
        "step": np.zeros(count, int),
        "params": jax.tree.map(lambda leaf: np.empty((count, *leaf.shape), leaf.dtype), params),
        **{name: np.zeros((count, seeds)) for name in _FIGURES},
    }
    stored = jxr.saving.load_extras(path, {"points": like})["points"]
    points, best = [], None
    for i, step in enumerate(stored["step"].tolist()):
        points.append(Point(step, {name: stored[name][i] for name in _FIGURES}))
        best = Best.of(best, points[-1], jax.tree.map(lambda x, i=i: x[i], stored["params"]))
    return points, best
