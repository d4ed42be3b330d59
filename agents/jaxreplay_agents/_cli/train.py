"""`jaxreplay train`: in an environment of JAX if one has the name, and else in Gymnasium's."""

import argparse
import contextlib
import re
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli import logs, resume, trainers
from jaxreplay_agents._cli.fit import Job, fit
from jaxreplay_agents._cli.outputs import default_folder
from jaxreplay_agents._cli.settings import Settings, parse, settings_of, with_settings
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.catalog import is_in_jax, make_env
from jaxreplay_agents._envs.interface import blank_step
from jaxreplay_agents._learners.agent import Recipe, Recurrent
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.interaction import stored_example
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer


def train(args: argparse.Namespace) -> int:
    mesh = trainers.mesh_of(args.devices)
    folder = args.out or default_folder(re.sub("[/:]", "-", args.env), latest=args.resume)
    flags, stored = resume.begun_with(folder) if args.resume else ({}, {})
    begun_with = flags.get(resume.LOG)
    # A run stays where it began, though gymnax has been installed since.
    needs_host = args.storage != "device" or not is_in_jax(args.env)
    hosted = flags.get(resume.HOSTED, False) if flags else needs_host
    _check_flags(args, hosted)
    name = args.agent or flags.get("--agent")
    evaluator = evaluators.for_training(args.env, hosted, _frames(name))
    suited = agents_for("train", type(evaluator.actions))
    if (name := name or suited[0]) not in suited:
        raise InputError(
            f"{args.env} has {evaluator.actions}, so --agent must be {' or '.join(suited)}."
        )
    atari = hosted and gym.is_atari(args.env)
    recipe = _recipe(args, name, evaluator, stored, atari)
    history = (_frames(name) if atari else 1) if hosted else None

    with as_input_error():
        buffer = trainers.live_buffer(recipe, mesh, history=history)
    facts = {"command": "train", "agent": name, "gymnasium": hosted}
    flags = {"--agent": name, "--devices": args.devices, resume.HOSTED: hosted, resume.LOG: None}
    if args.offline_data:
        if isinstance(recipe.agent, Recurrent) or atari:
            raise InputError("--offline-data cannot be used with r2d2 or with Atari.")
        log, _, _, facts["log"] = logs.read(args.offline_data, args, evaluator, name, begun_with)
        flags[resume.LOG] = logs.checksum(log)
        log = trainers.typed_like(log, evaluator.obs)
        logged = trainers.logged_buffer(log, buffer)
        buffer = jxr.Mixed([buffer, logged])
    arguments = trainers.loop_settings(recipe) | {"buffer": buffer}
    trainer: Any = (
        GymnasiumTrainer(**arguments)
        if hosted
        else OnlineTrainer(env=make_env(args.env), **arguments)
    )

    def init_in_jax(seed: int) -> Any:
        key = jax.random.key(seed)
        if not args.offline_data:
            return trainer.init(key)
        # An untrained agent, which standardizes as the log asks.
        start = OfflineTrainer(recipe.agent, logged, steps=1).init(key, log.fill(logged))
        return trainer.init(start.key, start)

    def init_on_host(seed: int) -> Any:
        key = jax.random.key(seed)
        start = None
        if args.offline_data:
            start = trainers.untrained_run(recipe, log, key)
            key = start.key
        envs = gym.open_vector(args.env, recipe.num_envs, frames=_frames(name))
        opened.callback(envs.close)
        path = folder / f"storage-{seed}"
        storage = trainers.open_storage(args.storage, path, with_log=bool(args.offline_data))
        with as_input_error():
            run = trainer.init(key, envs, start, storage=opened.enter_context(storage))
            if args.offline_data:
                log.fill(run.buffer_state, source=1)
        return run

    init = init_on_host if hosted else init_in_jax
    settings = settings_of(recipe, online=True)
    facts |= {"replay": recipe.replay, "n_step": settings["n_step"]}
    flags |= {"--replay": recipe.replay, "--n-step": settings["n_step"]}
    kind = recipe.title if recipe.n_step == 1 else f"{recipe.n_step}-step {recipe.title}"
    title = f"{kind} on {args.env}{' in Gymnasium' * hosted}, {recipe.replay} replay"
    example: Any = stored_example(trainer, blank_step(evaluator.obs, evaluator.actions))
    example = (example, example) if args.offline_data else example
    evaluator = evaluator._replace(curve_episodes=recipe.curve_episodes)
    job = Job(
        title, folder, trainer, init, evaluator, evaluator.obs, example, settings, flags, facts
    )
    with contextlib.ExitStack() as opened:
        return fit(args, job)


def _frames(agent: str | None) -> int:
    return AGENTS[agent].frames if agent in AGENTS else AGENTS["dqn"].frames


def _check_flags(args: argparse.Namespace, hosted: bool) -> None:
    if args.devices > 1 and (hosted or args.offline_data):
        raise InputError("--devices needs an environment in JAX, and no --offline-data.")
    if args.storage == "device":
        return
    if not hosted or (is_in_jax(args.env) and not gym.has_name(args.env)):
        raise InputError(
            f"--storage {args.storage} needs an environment in Gymnasium, but this run's "
            f"{args.env} is in JAX."
        )


def _recipe(
    args: argparse.Namespace, name: str, env: Evaluator, stored: Settings, atari: bool
) -> Recipe:
    """Each over the one before: the defaults, a resumed run's settings, and the user's."""
    recipes = AGENTS[name].recipes
    make = recipes.get("train --offline-data" if args.offline_data else "train", recipes["train"])
    recipe = make(env.obs_shape, env.actions)
    flags = {"steps": args.steps, "replay": args.replay, "n_step": args.n_step}
    changes = parse(args.set, flags, settings_of(recipe, online=True))
    steps = (stored | changes).get("steps", recipe.steps)
    fitted: Settings = {
        "capacity": min(recipe.capacity, steps),
        "warmup_steps": min(recipe.warmup_steps, steps // 10),
    }
    if atari:
        fitted["reward_clip"] = 0.0 if isinstance(recipe.agent, Recurrent) else 1.0
    if any(len(one.shape) == 3 and one.dtype == np.uint8 for one in jax.tree.leaves(env.obs)):
        fitted["pixel_scale"] = 1 / 255
    recipe = with_settings(recipe, fitted | stored | changes)
    if recipe.replay == "uniform" and (idle := sorted({"alpha", "beta"} & set(changes))):
        raise InputError(f"{idle[0]} is a setting of prioritized replay. Add --replay prioritized.")
    return recipe
