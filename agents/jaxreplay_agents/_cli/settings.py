"""`--set name=value`: the fields of a recipe, its agent and its network, in one namespace."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._envs.catalog import suggest
from jaxreplay_agents._learners.agent import Recipe, Recurrent
from jaxreplay_agents._learners.networks import fields_of

Settings = dict[str, Any]

REPLAYS = ("uniform", "prioritized")
LONGEST_N_STEP = 1000
_OFFLINE = ("steps", "batch_size", "curve_episodes")
_RECURRENT = ("length", "period", "burn_in")
# The environment decides the first three, and the others are no values that one could type.
_FIXED = ("num_actions", "low", "high", "network", "optimizer", "title", "agent")
# A float is at least 0, and an integer at least 1, unless it is listed here.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("gamma", "target_rate", "exploration_share", "expectile", "beta"), (0, 1)),
    **dict.fromkeys(("min_value", "max_value", "target_entropy"), (-math.inf, math.inf)),
    **dict.fromkeys(("warmup_steps", "burn_in"), (0, 2**31 - 1)),
    "temperature": (1e-9, math.inf),
    "n_step": (1, LONGEST_N_STEP),
}


def settings_of(recipe: Recipe, *, online: bool) -> Settings:
    agent: Any = recipe.agent
    unused = () if isinstance(agent, Recurrent) else _RECURRENT
    names = [name for name in (Recipe._fields if online else _OFFLINE) if name not in unused]
    values = {name: getattr(recipe, name) for name in names}
    for part in (agent, agent.network):
        values |= {name: getattr(part, name) for name in fields_of(part)}
    return {name: value for name, value in values.items() if name not in _FIXED}


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with those of the settings that it has. JSON's lists become tuples."""

    def among(names: Iterable[str]) -> Settings:
        values = {name: settings[name] for name in names if name in settings}
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}

    agent: Any = recipe.agent
    network = agent.network.clone(**among(fields_of(agent.network)))
    agent = dataclasses.replace(agent, network=network, **among(fields_of(agent)))
    return recipe._replace(agent=agent, **among(Recipe._fields))


def parse(assignments: Iterable[str], flags: Settings, defaults: Settings) -> Settings:
    """What the user changed, by `--set` and by those of the `flags` that were given."""
    changes = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes name=value, but got {assignment!r}.")
        if name not in defaults:
            hint = suggest(name, defaults)
            raise InputError(
                f"there is no setting {name!r}. {hint + ' ' if hint else ''}This run has: "
                f"{', '.join(sorted(defaults))}."
            )
        value = _value(name, text, defaults[name])
        if changes.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice: as {changes[name]} and as {value}.")
    return changes


def _value(name: str, text: str, default: Any) -> Any:
    """The text as a value of the default's type."""
    if isinstance(default, bool | str | None):
        words: Any = {"true": True, "false": False}
        words = {word: word for word in REPLAYS} if name == "replay" else words
        if text.lower() not in words:
            raise InputError(f"{name} is {text!r}, but must be {' or '.join(words)}.")
        return words[text.lower()]
    if isinstance(default, tuple):
        parts = filter(None, text.strip("()[]").split(","))
        return tuple(_number(f"each of {name}", part, int) for part in parts)
    return _number(name, text, type(default))


def _number(name: str, text: str, kind: type) -> Any:
    least, most = _RANGES.get(name, (1, 2**31 - 1) if kind is int else (0, math.inf))
    with contextlib.suppress(ValueError):
        if math.isfinite(value := float(text)) and least <= value == kind(value) <= most:
            return kind(value)
    rule = "a whole number" if kind is int else "a number"
    if math.isfinite(least):
        rule += f" from {least:g}" + (f" to {most}" if math.isfinite(most) else " up")
    raise InputError(f"{name} is {text!r}, but must be {rule}.")
