"""The settings of `jaxreplay train`: what suits the environment, and what the user changed."""

import argparse

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import initial
from jaxreplay_agents._cli.record import Record
from jaxreplay_agents._cli.settings import Settings, parse, pixel_scales, settings_of, with_settings
from jaxreplay_agents._learners.agent import Recipe, Recurrent
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.policy import Policy


def chosen_settings(
    args: argparse.Namespace,
    recipe: Recipe,
    env: Evaluator,
    resumed: Record | None,
    policy: Policy | None,
    atari: bool,
) -> Settings:
    """Returns a resumed run's settings, or those that suit a new one, and over them the user's."""
    flags = {"steps": args.steps, "replay": args.replay, "n_step": args.n_step}
    changes = parse(args.set, flags, settings_of(recipe, online=True))
    if resumed is None:
        settings = _fitted_settings(recipe, changes, env, atari)
        if policy is not None:
            settings |= initial.settings_for(policy, recipe, changes)
    else:
        settings = dict(resumed.settings)
        if settings["capacity"] == settings["steps"]:  # It was cut down to the run's length.
            longer = min(recipe.capacity, changes.get("steps", 0))
            settings["capacity"] = max(settings["capacity"], longer)
    settings |= changes

    is_uniform = settings.get("replay", recipe.replay) == "uniform"
    if is_uniform and (idle := sorted({"alpha", "beta"} & set(changes))):
        raise InputError(f"{idle[0]} is a setting of prioritized replay. Add --replay prioritized.")
    if "anchor_weight" in changes and not args.init:
        raise InputError(
            "anchor_weight is a setting of a run that starts from another. Add --init."
        )
    return settings


def _fitted_settings(recipe: Recipe, changes: Settings, env: Evaluator, atari: bool) -> Settings:
    changed = with_settings(recipe, changes)
    fitted: Settings = {
        "capacity": min(recipe.capacity, changed.steps),
        "warmup_steps": min(recipe.warmup_steps, changed.steps // 10),
        **pixel_scales(changed, env.obs_shape, env.obs_limits),
    }
    if atari and not isinstance(recipe.agent, Recurrent):
        fitted |= {"reward_clip": 1.0, "min_value": -10.0, "max_value": 10.0}  # As in Rainbow.
    if isinstance(recipe.agent, SAC) and recipe.agent.actor_follows_mean:
        # RLPD's actor learns once for each step of an environment.
        fitted["actor_period"] = max(1, changed.updates // changed.num_envs)
    return fitted
