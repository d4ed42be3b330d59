"""What `jaxreplay train`, `offline` and `evaluate` do. Each returns the exit status."""

import argparse
import dataclasses
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay import datasets
from jaxreplay_agents._base.actions import Bounds, Choices
from jaxreplay_agents._base.errors import INTERRUPTED, InputError, as_input_error
from jaxreplay_agents._cli import trainers
from jaxreplay_agents._cli.logs import match
from jaxreplay_agents._cli.outputs import default_folder, prepare_folder, write_run
from jaxreplay_agents._cli.resume import Checkpoints, began_without
from jaxreplay_agents._envs.catalog import make_env
from jaxreplay_agents._envs.interface import example_step
from jaxreplay_agents._learners.dqn import default_network
from jaxreplay_agents._learners.networks import QNetwork
from jaxreplay_agents._learners.policy import Policy, agent_of, load_policy, network_spec
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training import driver, evaluators
from jaxreplay_agents._training.evaluators import EPISODES, Evaluator
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.run import Run

_CHANNELS_FIRST = "channel-first images"  # A setting that earlier releases did not record.


def train(args: argparse.Namespace) -> int:
    mesh = trainers.mesh_of(args.devices)
    env, evaluator = make_env(args.env), evaluators.in_jax(args.env)
    name = agents_for("train", type(evaluator.actions))[0]
    recipe = AGENTS[name].recipes["train"](evaluator.obs_shape, evaluator.actions)
    steps = args.steps or recipe.steps
    trainer = trainers.online_trainer(recipe, env, steps, args.replay, args.n_step, mesh)
    kind = recipe.title if args.n_step == 1 else f"{args.n_step}-step {recipe.title}"
    return _fit(
        args,
        evaluator,
        trainer,
        trainer.init,
        example=example_step(env),
        settings={"--replay": args.replay, "--n-step": args.n_step, "--devices": args.devices},
        name=args.env,
        title=f"{kind} on {args.env}, {args.replay} replay",
        facts={"command": "train", "replay": args.replay, "n_step": args.n_step, "agent": name},
    )


def offline(args: argparse.Namespace) -> int:
    evaluator = evaluators.in_gymnasium(args.env) if args.env else None
    with as_input_error():
        log = datasets.load(args.files, time_limit=args.time_limit)
    log, actions, name = match(log, evaluator, args.agent)
    print(
        f"Read {log.rows:,} rows, {len(log):,} episodes, mean return {log.mean_return:.1f}, "
        f"{log.transitions:,} transitions."
    )
    if unusable := log.rows - log.transitions:
        print(f"Rows that end a truncated episode, and so give no transition: {unusable:,}.")
    if evaluator is None:
        print(f"Without --env nothing is evaluated, and the policy takes the log's {actions}.")
    if isinstance(actions, Bounds) and (beyond := actions.count_beyond(log.steps.action)):
        print(f"Actions beyond the bounds of {args.env}, which count as on them: {beyond:,}.")

    subject = args.env or args.files[0].absolute().stem
    recipe = AGENTS[name].recipes["offline"](log.steps.obs.shape[1:], actions)
    buffer, steps = jxr.uniform(log.transitions), args.steps or recipe.steps
    agent: Any = recipe.agent
    if args.resume and _has_channels_first(agent) and isinstance(actions, Choices):
        folder = args.out or default_folder(f"{subject}-offline", latest=True)
        if began_without(folder, _CHANNELS_FIRST):
            print("This run read its images as channel-last, and goes on so. A new one would not.")
            network = default_network(log.steps.obs.shape[1:], actions, last=True)
            agent = dataclasses.replace(agent, network=network)
    trainer = OfflineTrainer(agent, buffer, steps=steps, batch_size=recipe.batch_size)
    filled = log.fill(buffer)
    counts = {"rows": log.rows, "episodes": len(log), "transitions": log.transitions}
    source = {"files": list(map(str, args.files)), **counts, "mean_return": log.mean_return}
    return _fit(
        args,
        evaluator,
        trainer,
        lambda key: trainer.init(key, filled),
        example=jax.tree.map(lambda column: column[0], log.steps),
        settings={"--agent": name, "a log with checksum": _checksum(log.steps)},
        name=f"{subject}-offline",
        title=f"{recipe.title} on {subject}",
        facts={"command": "offline", "log": source, "agent": name},
    )


def _has_channels_first(agent: Any) -> bool:
    return isinstance(agent.network, QNetwork) and bool(agent.network.channels_first)


def _fit(
    args: argparse.Namespace,
    evaluator: Evaluator | None,
    trainer: driver.Trainer,
    init: Callable[[jax.Array], Run],
    *,
    example: Any,
    settings: dict[str, object],
    name: str,
    title: str,
    facts: dict[str, Any],
) -> int:
    agent: Any = trainer.agent
    shape, from_log = example.obs.shape, isinstance(trainer, OfflineTrainer)
    unit = "updates" if from_log else "environment steps"
    folder = args.out or default_folder(name, latest=args.resume)
    replaces = prepare_folder(folder)
    flags = {"--env": args.env, "--seeds": args.seeds, "--steps": trainer.steps}
    if _has_channels_first(agent):
        settings[_CHANNELS_FIRST] = True
        print(f"Observations of shape {shape} are read as images with their channels first.")
    checkpoints = Checkpoints(folder, trainer, {"the command": facts["command"]} | flags | settings)
    if not args.resume:
        checkpoints.refuse_to_replace_unfinished()
    print(f"{title}. Compiling...", flush=True)
    began = time.perf_counter()
    # One seed at a time: `init` runs once, and compiles several times faster without `vmap`.
    start = driver.Progress.start([init(jax.random.key(seed)) for seed in range(args.seeds)])
    progress = (args.resume and checkpoints.load(start, example)) or start
    if progress is not start:
        print(f"Resuming the run in {folder}, {progress.done / trainer.iterations:.0%} done.")
    elif replaces:
        print(f"This run will replace the earlier one in {folder}.")
    elif args.resume:
        print(f"There is no checkpoint in {folder} yet, so this starts from the beginning.")

    with driver.deferred_interrupt() as stop:
        for progress in driver.drive(trainer, progress, evaluator, bar=True):  # noqa: B020
            if stop.is_set():
                break
            checkpoints.save(progress, unless_within=args.checkpoint_every)
        checkpoints.save(progress)
        # After the save: a point at an interruption is no part of the run that is resumed.
        points = driver.measured(trainer, progress, evaluator).points
        interrupted = progress.done < trainer.iterations
        # Choosing by the environment would make an offline result depend on more than the log.
        params, policy_steps = driver.keep(points, best=not from_log)
        returns = evaluator.mean_returns(agent, params, EPISODES, final=True) if evaluator else None
        summary = {
            **facts,
            "env": args.env,
            "seeds": args.seeds,
            "steps": points[-1].step,
            "interrupted": interrupted,
            "seconds": round(time.perf_counter() - began, 1),
            "policy_step": policy_steps,
            "final_return": None if returns is None else returns.tolist(),
        }
        policy = Policy(
            args.env, shape, agent.network, params, agent_name=facts["agent"], offline=from_log
        )
        write_run(folder, policy, points, summary, title=title, unit=unit)

    if interrupted:
        print(f"Interrupted after {points[-1].step:,} {unit}. Add --resume to go on.")
    if returns is not None:
        _report(args.env, returns, EPISODES)
    print(f"Wrote the policy, metrics, learning curve and summary to {folder}")
    return INTERRUPTED if interrupted else 0


def evaluate(args: argparse.Namespace) -> int:
    policy = load_policy(args.folder)
    name = args.env or policy.env_name
    if name is None:
        raise InputError("this policy was trained without an environment. Name one with --env.")
    if ":" in name and not args.env:
        # Gymnasium imports the module before the colon, and a file must never choose code to run.
        raise InputError(f"{name!r} imports a module. If you trust it, pass it as --env.")
    evaluator = evaluators.in_gymnasium(name) if policy.offline else evaluators.in_jax(name)
    actions = network_spec(policy).actions(policy.network)
    if policy.obs_shape != evaluator.obs_shape or not actions.within(evaluator.actions):
        raise InputError(
            f"the policy is for observations of shape {policy.obs_shape} and {actions}, "
            f"but {name} has {evaluator.obs_shape} and {evaluator.actions}."
        )
    returns = evaluator.mean_returns(agent_of(policy), policy.params, args.episodes, final=True)
    _report(name, returns, args.episodes)
    return 0


def _checksum(columns: Any) -> str:
    crc = 0
    for column in jax.tree.leaves(columns):
        crc = zlib.crc32(np.ascontiguousarray(column).data, crc)
    return f"{crc:08x}"


def _report(env_name: str, returns: np.ndarray, episodes: int) -> None:
    print(f"Mean greedy return over {episodes} episodes of {env_name}:")
    for seed, value in enumerate(returns):
        print(f"  seed {seed}: {value:.2f}")
    if len(returns) > 1:
        print(f"  median: {np.median(returns):.2f}")
