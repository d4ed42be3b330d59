"""The settings of `jaxreplay train`: what suits the environment, and what the user changed."""

import argparse

from jaxreplay._common.integers import ceil_div
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._cli import init_policy
from jaxreplay_agents._cli.record import Record
from jaxreplay_agents._cli.settings import Settings, parse, pixel_scales, settings_of, with_settings
from jaxreplay_agents._cli.train_env import TrainEnv
from jaxreplay_agents._learners.agent import Recurrent
from jaxreplay_agents._learners.recipe import Recipe
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._training.policy import Policy

# These join the recorded settings, so that resuming does not need the file of `--init`.
_FROM_POLICY = ("low", "high", "limits")
# Each is a client of the server, which keeps room for as many again that replace dead ones.
MOST_APEX_ENVS = 512
_ATARI_SETTINGS = {"reward_clip": 1.0, "min_value": -10.0, "max_value": 10.0}  # Rainbow has these.


def choose_settings(
    args: argparse.Namespace,
    recipe: Recipe,
    env: TrainEnv,
    resumed: Record | None,
    policy: Policy | None,
) -> tuple[Recipe, Settings]:
    """Returns the recipe to train with, and the settings to record.

    The user's changes apply over a resumed run's settings, or over those that suit a new run.
    """
    flags = {"steps": args.steps, "replay": args.replay, "n_step": args.n_step}
    changes = parse(args.set, flags, settings_of(recipe, online=True))
    if resumed is not None:
        chosen = _for_resumed_run(recipe, changes, resumed)
    else:
        chosen = _for_new_run(recipe, changes, env)
        if args.actors:
            chosen |= _for_apex(recipe, args.actors)
        if policy is not None:
            chosen |= init_policy.settings_for(policy, recipe, changes)
    chosen |= changes
    _refuse_unused(changes, replay=chosen.get("replay", recipe.replay), has_init=bool(args.init))

    recipe = with_settings(recipe, chosen)
    if args.actors:
        _check_for_apex(recipe, changes, args.actors)
    from_policy = {name: chosen[name] for name in _FROM_POLICY if name in chosen}
    return recipe, settings_of(recipe, online=True) | from_policy


def _for_resumed_run(recipe: Recipe, changes: Settings, resumed: Record) -> Settings:
    """Returns the recorded settings. A capacity that was cut to the run's length grows with it."""
    settings = dict(resumed.settings)
    if settings["capacity"] == settings["steps"]:
        longer = min(recipe.capacity, changes.get("steps", 0))
        settings["capacity"] = max(settings["capacity"], longer)
    return settings


def _for_new_run(recipe: Recipe, changes: Settings, env: TrainEnv) -> Settings:
    """Returns the defaults that suit the run's length and its environment."""
    changed = with_settings(recipe, changes)
    fitted: Settings = {
        "capacity": min(recipe.capacity, changed.steps),
        "warmup_steps": min(recipe.warmup_steps, changed.steps // 10),
        **pixel_scales(changed, env.evaluator.obs_shape, env.evaluator.obs_limits),
    }
    if env.is_atari and not isinstance(recipe.agent, Recurrent):
        fitted |= _ATARI_SETTINGS
    if isinstance(recipe.agent, SAC) and recipe.agent.actor_follows_mean:
        # RLPD's actor learns once for each step of an environment.
        fitted["actor_period"] = max(1, changed.updates // changed.num_envs)
    return fitted


def _for_apex(recipe: Recipe, actors: int) -> Settings:
    """Returns the defaults of Horgan et al. (2018), with an environment or more for each actor."""
    settings: Settings = {"replay": "prioritized", "n_step": 3}
    if recipe.epsilon:  # Otherwise a noisy network explores.
        settings |= {"epsilon": 0.4, "final_epsilon": 0.4**8}
    multiple = ceil_div(actors, recipe.num_envs)  # The updates for each step stay as they are.
    return settings | {"num_envs": multiple * recipe.num_envs, "updates": multiple * recipe.updates}


def _check_for_apex(recipe: Recipe, changes: Settings, actors: int) -> None:
    if not actors <= recipe.num_envs <= MOST_APEX_ENVS:
        raise InputError(
            f"num_envs is {recipe.num_envs}, but with --actors {actors} it must be from {actors} "
            f"to {MOST_APEX_ENVS}."
        )
    if "exploration_share" in changes:
        raise InputError(
            "exploration_share has no effect with --actors. Each environment keeps one epsilon, "
            "from epsilon in the first to final_epsilon in the last."
        )


def _refuse_unused(changes: Settings, *, replay: str, has_init: bool) -> None:
    """Raises if the user changed a setting that would have no effect on this run."""
    for name in ("alpha", "beta"):
        if name in changes and replay == "uniform":
            raise InputError(
                f"{name} is a setting of prioritized replay. Add --replay prioritized."
            )
    if "anchor_weight" in changes and not has_init:
        raise InputError(
            "anchor_weight is a setting of a run that starts from another. Add --init."
        )
