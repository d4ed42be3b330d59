"""`jaxreplay offline`: learning from logged episodes."""

import argparse

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.aliases import PlainBuffer, ReplayState
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.observations import arrays_in, shape_of
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._cli import logs, migration, training_log, units
from jaxreplay_agents._cli.fit import fit
from jaxreplay_agents._cli.job import Job
from jaxreplay_agents._cli.logs import LogRequest, Reading
from jaxreplay_agents._cli.outputs import default_name
from jaxreplay_agents._cli.record import LOG_CHECKSUM, Record, fill_in_flags
from jaxreplay_agents._cli.resume import find_resumed
from jaxreplay_agents._cli.settings import Settings, parse, pixel_scales, settings_of, with_settings
from jaxreplay_agents._learners.bc import horizon_of
from jaxreplay_agents._learners.recipe import Recipe
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.curve import Curve, HeldOut
from jaxreplay_agents._training.offline import OfflineTrainer


def offline(args: argparse.Namespace) -> int:
    """Runs the command, and returns its exit status."""
    resumed = find_resumed(args, _folder_name(args) if args.env or args.files else None)
    fill_in_flags(args, resumed, "offline")
    if not args.files:
        raise InputError("name the log, as FILE. See 'jaxreplay offline --help'.")
    env = evaluators.for_logs(args.env) if args.env else None

    reading = training_log.load(LogRequest(args.files, args, env, args.agent), resumed)
    args.agent = reading.agent
    log = reading.log
    example = tree_index(log.steps, 0)

    obs_shape = shape_of(example.obs)
    make_recipe = AGENTS[args.agent].recipes["offline"]
    resumed = migration.with_all_settings(resumed, make_recipe, obs_shape, reading.actions)
    recipe = _adjusted(make_recipe(obs_shape, reading.actions), args, reading, resumed)
    horizon = horizon_of(recipe.agent)
    training, validation = _hold_out(log, recipe.holdout)
    held_out = None if validation is None else _all_rows(validation, horizon)

    buffer = _buffer_for(training, horizon)
    trainer = OfflineTrainer(recipe.agent, buffer, steps=recipe.steps, batch_size=recipe.batch_size)
    filled = training.fill(buffer)
    job = Job(
        title=f"{recipe.title} on {_subject(args)}",
        folder_name=_folder_name(args),
        trainer=trainer,
        init=lambda seed, folder: trainer.init(jax.random.key(seed), filled),
        curve=Curve(recipe.curve_points, env, recipe.curve_episodes, held_out),
        obs=example.obs,
        example=example,
        settings=settings_of(recipe, online=False),
        flags={"--agent": args.agent, LOG_CHECKSUM: logs.checksum(log)},
        facts={"command": "offline", "log": logs.facts(args.files, log), "agent": args.agent},
        resumed=resumed,
        limits=reading.limits,
        # On a few demonstrations, the held-out loss has fallen before any later point.
        measures_start=horizon > 1,
    )
    return fit(args, job)


def _subject(args: argparse.Namespace) -> str:
    """Returns what the run is named after: its environment, or else its first file."""
    return args.env or args.files[0].absolute().stem


def _folder_name(args: argparse.Namespace) -> str:
    return default_name(f"{_subject(args)}-offline", args.seed)


def _adjusted(
    recipe: Recipe, args: argparse.Namespace, reading: Reading, resumed: Record | None
) -> Recipe:
    """Returns the recipe with what suits the log, or a resumed run's settings, and the user's."""
    changes = parse(args.set, {"steps": args.steps}, settings_of(recipe, online=False))
    if resumed is not None:
        return with_settings(recipe, resumed.settings | changes)
    steps = reading.log.steps
    fitted: Settings = dict(AGENTS[args.agent].settings_for_log(steps, reading.actions))
    for setting in fitted.keys() - changes.keys():
        print(f"For this log, {setting} is {fitted[setting]:g}.")
    limits = [units.largest_size(field) for field in arrays_in(steps.obs)]
    fitted |= pixel_scales(with_settings(recipe, changes), shape_of(steps.obs, skip=1), limits)
    return with_settings(recipe, fitted | changes)


def _hold_out(log: Episodes, fraction: float) -> tuple[Episodes, Episodes | None]:
    """Returns the episodes to train on, and those to report a loss on, if there are any."""
    if not fraction:
        return log, None
    episodes = np.count_nonzero(log.steps.terminated | log.steps.truncated)
    if episodes < 2:
        print("The log has one episode, so none is held out.")
        return log, None
    training, held_out = log.holdout(fraction)
    print(
        f"Held out from training, for the reported loss: {len(held_out):,} of {len(log):,} "
        "episodes. To train on all, pass --set holdout=0."
    )
    return training, held_out


def _buffer_for(log: Episodes, horizon: int) -> PlainBuffer:
    """Returns a uniform buffer with room for the log, whose rows have `horizon` actions."""
    if horizon == 1:
        return jxr.uniform(log.transitions)
    # Each episode's final observation takes a slot, and even a short log needs room for a chunk.
    capacity = log.transitions + len(log) + horizon
    return jxr.TrajectoryBuffer(capacity, view=jxr.Chunks(horizon))


def _all_rows(log: Episodes, horizon: int) -> HeldOut:
    """Returns a row for each of the log's steps, on the host, in the form that is trained on."""
    if horizon == 1:
        return log.steps
    buffer = _buffer_for(log, horizon)
    filled: ReplayState = log.fill(buffer)
    return jax.device_get(buffer.contents(filled).trim().data)
