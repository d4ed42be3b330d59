"""`--set name=value`: the fields of a recipe, its agent and its network, in one namespace."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flax.linen as nn

from jaxreplay_agents._base.errors import InputError, suggest
from jaxreplay_agents._base.integers import INT32_MAX
from jaxreplay_agents._base.observations import Shape, array_shapes
from jaxreplay_agents._learners.agent import Recurrent, network_of
from jaxreplay_agents._learners.bc import BC, LONGEST_HORIZON
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import fields_of
from jaxreplay_agents._learners.recipe import Recipe, replace_fields

Settings = dict[str, Any]

REPLAYS = ("uniform", "prioritized")
LONGEST_N_STEP = 1000
_OFFLINE = ("steps", "batch_size", "curve_episodes", "curve_points", "holdout")
_RECURRENT = ("length", "period", "burn_in")
# The environment decides the first three, and the others are no values that one could type.
_FIXED = ("num_actions", "low", "high", "network", "optimizer", "title", "agent")
# A float is at least 0, and an integer at least 1, unless it is listed here.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("gamma", "target_rate", "exploration_share", "expectile", "beta"), (0, 1)),
    **dict.fromkeys(("epsilon", "final_epsilon"), (0, 1)),
    **dict.fromkeys(("min_value", "max_value"), (-math.inf, math.inf)),
    **dict.fromkeys(("warmup_steps", "burn_in"), (0, INT32_MAX)),
    "target_entropy": (-math.inf, 0.69),  # No policy has more than a uniform one, log(2).
    "holdout": (0, 0.99),
    "temperature": (1e-9, math.inf),
    "n_step": (1, LONGEST_N_STEP),
    "horizon": (1, LONGEST_HORIZON),
}


def settings_of(recipe: Recipe, *, online: bool) -> Settings:
    """Returns every value of the recipe that `--set` can change for this kind of run."""
    agent = recipe.agent
    names = Recipe._fields if online else _OFFLINE
    values = {name: getattr(recipe, name) for name in names}
    values |= {name: getattr(agent, name) for name in fields_of(agent)}
    values |= network_settings(network_of(agent))
    unused = set(_FIXED)
    if not isinstance(agent, Recurrent):
        unused.update(_RECURRENT)
    if not isinstance(agent, BC):
        unused.add("holdout")
    if not online:
        unused.add("anchor_weight")
    return {name: value for name, value in values.items() if name not in unused}


def network_settings(network: nn.Module) -> Settings:
    """Returns a network's arguments."""
    return {name: getattr(network, name) for name in fields_of(network)}


def pixel_scales(recipe: Recipe, obs_shape: Shape, limits: Sequence[float]) -> Settings:
    """Returns the setting that scales each image to at most 1, from each field's largest size."""
    network = network_of(recipe.agent)
    if "channels" not in fields_of(network):
        return {}
    is_image = Convolutions.of(network).is_image
    fields = zip(array_shapes(obs_shape), limits, strict=True)
    image_limits = [limit for shape, limit in fields if is_image(shape)]
    scales = tuple(1 / limit if 0 < limit < math.inf else 1.0 for limit in image_limits)
    if not scales:
        return {}
    return {"pixel_scale": scales[0] if len(set(scales)) == 1 else scales}


def with_settings(recipe: Recipe, settings: Settings) -> Recipe:
    """Returns the recipe with those of the settings that it has. JSON's lists become tuples."""

    def settings_among(names: Iterable[str]) -> Settings:
        values = {name: settings[name] for name in names if name in settings}
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}

    network = network_of(recipe.agent)
    network = network.clone(**settings_among(fields_of(network)))
    agent = replace_fields(recipe.agent, network=network, **settings_among(fields_of(recipe.agent)))
    return recipe._replace(agent=agent, **settings_among(Recipe._fields))


def parse(assignments: Iterable[str], flags: Settings, defaults: Settings) -> Settings:
    """Returns what the user changed, by `--set` and by those of the `flags` that were given."""
    changes = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes name=value, but got {assignment!r}.")
        if name not in defaults:
            hint = suggest(name, defaults)
            if name == "horizon":
                hint = "Only offline --agent bc has it."
            raise InputError(
                f"there is no setting {name!r}. {hint + ' ' if hint else ''}This run has: "
                f"{', '.join(sorted(defaults))}."
            )
        value = _parse_value(name, text, defaults[name])
        if changes.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice: as {changes[name]} and as {value}.")
    return changes


def _parse_value(name: str, text: str, default: object) -> object:
    """Returns the text as a value of the default's type."""
    if name == "replay":
        return _parse_word(name, text, {word: word for word in REPLAYS})
    if isinstance(default, bool | str | None):
        return _parse_word(name, text, {"true": True, "false": False})
    parts = [part for part in text.strip("()[]").split(",") if part]
    if name == "pixel_scale" and len(parts) > 1:
        return tuple(_parse_number(name, part, float) for part in parts)
    if isinstance(default, tuple):
        return tuple(_parse_number(name, part, int, subject=f"each of {name}") for part in parts)
    return _parse_number(name, text, type(default))


def _parse_word(name: str, text: str, meanings: Mapping[str, object]) -> object:
    if text.lower() not in meanings:
        raise InputError(f"{name} is {text!r}, but must be {' or '.join(meanings)}.")
    return meanings[text.lower()]


def _parse_number(name: str, text: str, kind: type, subject: str | None = None) -> float:
    """Returns the text as an `int` or a `float`. Raises unless it is in the setting's range."""
    usual_range = (1, INT32_MAX) if kind is int else (0, math.inf)
    least, most = _RANGES.get(name, usual_range)
    with contextlib.suppress(ValueError):
        value = float(text)
        if math.isfinite(value) and least <= value <= most and kind(value) == value:
            return kind(value)
    noun = "a whole number" if kind is int else "a number"
    raise InputError(f"{subject or name} is {text!r}, but must be {noun}{_in_words(least, most)}.")


def _in_words(least: float, most: float) -> str:
    """Returns a range as the end of a sentence."""
    if math.isfinite(least) and math.isfinite(most):
        return f" from {least:g} to {most}"
    if math.isfinite(least):
        return f" from {least:g} up"
    if math.isfinite(most):
        return f" up to {most}"
    return ""
