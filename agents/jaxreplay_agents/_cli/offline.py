"""`jaxreplay offline`: learning from logged episodes."""

import argparse
import dataclasses
from typing import Any

import jax

import jaxreplay as jxr
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli import logs, resume, sources
from jaxreplay_agents._cli.fit import CHANNELS_FIRST, Job, fit
from jaxreplay_agents._cli.outputs import default_folder
from jaxreplay_agents._cli.settings import parse, settings_of, with_settings
from jaxreplay_agents._learners.dqn import default_network
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents.robot._load import HIGH, LOW


def offline(args: argparse.Namespace) -> int:
    evaluator = evaluators.for_logs(args.env) if args.env else None
    subject = args.env or args.files[0].absolute().stem
    folder = args.out or default_folder(f"{subject}-offline", latest=args.resume)
    flags, stored = resume.begun_with(folder) if args.resume else ({}, {})
    begun_with = flags.get(resume.LOG)
    log, actions, name, source = logs.read(args.files, args, evaluator, args.agent, begun_with)
    example = jax.tree.map(lambda column: column[0], log.steps)

    recipe = AGENTS[name].recipes["offline"](shape_of(example.obs), actions)
    defaults = settings_of(recipe, online=False)
    changes = parse(args.set, {"steps": args.steps}, defaults)
    read_as_last = flags and CHANNELS_FIRST not in flags and defaults.get("channels_first")
    if read_as_last and isinstance(actions, Choices):
        print("This run read its images as channel-last, and goes on so. A new one would not.")
        agent: Any = recipe.agent
        network = default_network(shape_of(example.obs), actions, last=True)
        recipe = recipe._replace(agent=dataclasses.replace(agent, network=network))
    # Never on resuming: a run that recorded no settings began with the recipe's own.
    fitted = {} if flags else dict(AGENTS[name].for_log(log.steps, actions))
    for setting in fitted.keys() - changes.keys():
        print(f"For this log, {setting} is {fitted[setting]:g}.")
    recipe = with_settings(recipe, fitted | stored | changes)

    buffer = jxr.uniform(log.transitions)
    trainer = OfflineTrainer(recipe.agent, buffer, steps=recipe.steps, batch_size=recipe.batch_size)
    filled = log.fill(buffer)
    job = Job(
        title=f"{recipe.title} on {subject}",
        folder=folder,
        trainer=trainer,
        init=lambda seed: trainer.init(jax.random.key(seed), filled),
        evaluator=evaluator and evaluator._replace(curve_episodes=recipe.curve_episodes),
        obs=example.obs,
        example=example,
        settings=settings_of(recipe, online=False),
        flags={"--agent": name, resume.LOG: logs.checksum(log)},
        facts={"command": "offline", "log": source, "agent": name},
        limits=(LOW, HIGH) if sources.is_robot_log(args.files) else None,
    )
    return fit(args, job)
