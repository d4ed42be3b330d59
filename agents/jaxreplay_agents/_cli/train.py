"""`jaxreplay train`: learning online, in an environment of JAX or of Gymnasium."""

import argparse
import contextlib
from pathlib import Path
from typing import NamedTuple

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli import logs, migration, trainers, training_log
from jaxreplay_agents._cli.fit import fit
from jaxreplay_agents._cli.job import Job
from jaxreplay_agents._cli.log_matching import with_dtypes_of
from jaxreplay_agents._cli.logs import LogRequest
from jaxreplay_agents._cli.outputs import default_name
from jaxreplay_agents._cli.record import IN_GYMNASIUM, LOG_CHECKSUM, Record, fill_in_flags
from jaxreplay_agents._cli.resume import find_resumed
from jaxreplay_agents._cli.run_factory import RunFactory
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._cli.train_env import DEFAULT_ENV, TrainEnv, choose_env_and_agent
from jaxreplay_agents._cli.train_settings import choose_settings
from jaxreplay_agents._envs.interface import example_step_in
from jaxreplay_agents._learners.agent import Recurrent
from jaxreplay_agents._learners.recipe import Recipe, RecipeFactory
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.curve import Curve
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.online_base import stored_example
from jaxreplay_agents._training.policy import Policy, load_policy


class _Log(NamedTuple):
    """The log of `--offline-data`."""

    episodes: Episodes  # Its observations have the environment's dtypes.
    checksum: str
    facts: JsonObject


def train(args: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    # Find the run to resume, the policy to start from, and the environment.
    folder_name = _folder_name(args)
    resumed = find_resumed(args, folder_name)
    fill_in_flags(args, resumed, "train")
    mesh = trainers.make_mesh(args.devices)  # This comes first, since loading a policy starts JAX.
    policy = _policy_to_start_from(args, resumed)
    env = choose_env_and_agent(args, resumed, policy)
    training_log.check_keep_last_row(args, args.agent)
    obs = env.evaluator.obs
    actions = env.evaluator.actions

    # Choose the settings.
    make_recipe = _recipe_factory(args)
    resumed = migration.with_all_settings(resumed, make_recipe, shape_of(obs), actions)
    defaults = make_recipe(shape_of(obs), actions)
    recipe, settings = choose_settings(args, defaults, env, resumed, policy)

    # Build the trainer, with a second buffer if there is a log.
    log = _read_log(args, recipe, env, resumed)
    episodes = None if log is None else log.episodes
    trainer: OnlineTrainer | GymnasiumTrainer
    if args.actors:
        trainer = trainers.make_apex_trainer(recipe, env)
    else:
        trainer = trainers.make_trainer(recipe, env, mesh, episodes)
    smaller_buffer = None
    if resumed is not None and resumed.settings["capacity"] < recipe.capacity:
        earlier_recipe = recipe._replace(capacity=resumed.settings["capacity"])
        smaller_buffer = trainers.make_buffer(earlier_recipe, env, mesh, episodes)
    example = stored_example(trainer, example_step_in(obs, actions))

    with contextlib.closing(RunFactory(args, trainer, settings, env, episodes, policy)) as runs:
        job = Job(
            title=_title(recipe, env, args.actors),
            folder_name=folder_name,
            trainer=trainer,
            init=runs.new_run,
            curve=Curve(recipe.curve_points, env.evaluator, recipe.curve_episodes),
            obs=obs,
            example=example if log is None else (example, example),
            settings=settings,
            flags=_flags(args, env, log),
            facts=_facts(args, settings, env, log),
            resumed=resumed,
            smaller_buffer=smaller_buffer,
            limits=settings.get("limits"),
            measures_start=policy is not None,
        )
        return fit(args, job)


def _folder_name(args: argparse.Namespace) -> str:
    if args.init and not args.env:
        return default_name(f"{Path(args.init).stem}-online", args.seed)
    return default_name(args.env or DEFAULT_ENV, args.seed)


def _policy_to_start_from(args: argparse.Namespace, resumed: Record | None) -> Policy | None:
    """Returns the policy of `--init`. A run with a checkpoint no longer needs that file."""
    if not args.init or (resumed is not None and resumed.has_checkpoint):
        return None
    policy = load_policy(args.init)
    if policy.horizon > 1:
        raise InputError(
            f"--init has a policy that predicts {policy.horizon} actions at once, but the agents "
            "of train choose one. Start from a run of bc with horizon=1."
        )
    return policy


def _recipe_factory(args: argparse.Namespace) -> RecipeFactory:
    recipes = AGENTS[args.agent].recipes
    if args.offline_data and "train --offline-data" in recipes:
        return recipes["train --offline-data"]
    return recipes["train"]


def _read_log(
    args: argparse.Namespace, recipe: Recipe, env: TrainEnv, resumed: Record | None
) -> _Log | None:
    if not args.offline_data:
        return None
    if isinstance(recipe.agent, Recurrent) or env.is_atari:
        raise InputError("--offline-data cannot be used with r2d2 or with Atari.")
    request = LogRequest(args.offline_data, args, env.evaluator, args.agent)
    log = training_log.load(request, resumed).log
    checksum = logs.checksum(log)
    facts = logs.facts(args.offline_data, log)
    return _Log(with_dtypes_of(log, env.evaluator.obs), checksum, facts)


def _title(recipe: Recipe, env: TrainEnv, actors: int | None) -> str:
    agent = recipe.title if recipe.n_step == 1 else f"{recipe.n_step}-step {recipe.title}"
    where = " in Gymnasium" if env.in_gymnasium else ""
    title = f"{agent} on {env.evaluator.name}{where}, {recipe.replay} replay"
    if not actors:
        return title
    noun = "actor" if actors == 1 else "actors"
    return f"{title}, Ape-X with {actors} {noun}"


def _flags(args: argparse.Namespace, env: TrainEnv, log: _Log | None) -> JsonObject:
    """Returns what cannot change on resuming, besides the settings."""
    return {
        "--agent": args.agent,
        "--devices": args.devices,
        "--init": args.init,
        IN_GYMNASIUM: env.in_gymnasium,
        LOG_CHECKSUM: None if log is None else log.checksum,
    }


def _facts(
    args: argparse.Namespace, settings: Settings, env: TrainEnv, log: _Log | None
) -> JsonObject:
    """Returns this command's entries in the summary."""
    facts = {
        "command": "train",
        "agent": args.agent,
        "gymnasium": env.in_gymnasium,
        "init": args.init,
        "replay": settings["replay"],
        "n_step": settings["n_step"],
    }
    if args.actors:
        facts["actors"] = args.actors
    if log is not None:
        facts["log"] = log.facts
    return facts
