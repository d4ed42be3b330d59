"""What `jaxreplay train`, `offline` and `evaluate` do. Each returns the exit status."""

import argparse
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay import datasets
from jaxreplay_agents import _recipes
from jaxreplay_agents._actions import Bounds, Choices
from jaxreplay_agents._arenas import Arena, compiled_arena, gymnasium_arena
from jaxreplay_agents._driver import EPISODES, Progress, deferred_interrupt, drive, keep, measured
from jaxreplay_agents._envs import make_env
from jaxreplay_agents._errors import InputError, as_input_error
from jaxreplay_agents._logged import match
from jaxreplay_agents._networks import Actor
from jaxreplay_agents._offline import OfflineTrainer
from jaxreplay_agents._online import OnlineTrainer, example_step
from jaxreplay_agents._outputs import default_folder, prepare_folder, write_run
from jaxreplay_agents._policy import Policy, agent_of, load_policy, name_of
from jaxreplay_agents._resume import Checkpoints
from jaxreplay_agents._run import Run

INTERRUPTED = 130
_TITLES = {"dqn": "Offline DQN (CQL)", "td3bc": "TD3+BC", "iql": "IQL"}


def train(args: argparse.Namespace) -> int:
    mesh = _recipes.mesh_of(args.devices)
    env = make_env(args.env)
    trainer = _recipes.online_trainer(env, args.replay, args.steps, args.n_step, mesh)
    arena = compiled_arena(args.env)
    kind = "DQN" if isinstance(arena.actions, Choices) else "TD3"
    kind = kind if args.n_step == 1 else f"{args.n_step}-step {kind}"
    return _fit(
        args,
        arena,
        trainer,
        trainer.init,
        example=example_step(env),
        settings={"--replay": args.replay, "--n-step": args.n_step, "--devices": args.devices},
        obs_shape=arena.obs_shape,
        name=args.env,
        title=f"{kind} on {args.env}, {args.replay} replay",
        facts={"command": "train", "replay": args.replay, "n_step": args.n_step},
    )


def offline(args: argparse.Namespace) -> int:
    arena = gymnasium_arena(args.env) if args.env else None
    with as_input_error():
        log = datasets.load(args.files, time_limit=args.time_limit)
    log, actions = match(log, arena, args.agent)
    print(
        f"Read {log.rows:,} rows, {len(log):,} episodes, mean return {log.mean_return:.1f}, "
        f"{log.transitions:,} transitions."
    )
    if unusable := log.rows - log.transitions:
        print(f"Rows that end a truncated episode, and so give no transition: {unusable:,}.")
    if arena is None:
        print(f"Without --env nothing is evaluated, and the policy takes the log's {actions}.")
    if isinstance(actions, Bounds) and (beyond := actions.count_beyond(log.steps.action)):
        print(f"Actions beyond the bounds of {args.env}, which count as on them: {beyond:,}.")

    obs_shape, subject = log.steps.obs.shape[1:], args.env or args.files[0].absolute().stem
    trainer = _recipes.offline_trainer(args.agent, obs_shape, actions, log.transitions, args.steps)
    filled = log.fill(trainer.buffer)
    counts = {"rows": log.rows, "episodes": len(log), "transitions": log.transitions}
    return _fit(
        args,
        arena,
        trainer,
        lambda key: trainer.init(key, filled),
        example=jax.tree.map(lambda column: column[0], log.steps),
        settings={"--agent": name_of(trainer.agent), "a log with checksum": _checksum(log.steps)},
        obs_shape=obs_shape,
        name=f"{subject}-offline",
        title=f"{_TITLES[name_of(trainer.agent)]} on {subject}",
        facts={
            "command": "offline",
            "log": {"files": list(map(str, args.files)), **counts, "mean_return": log.mean_return},
        },
    )


def _fit(
    args: argparse.Namespace,
    arena: Arena | None,
    trainer: OnlineTrainer | OfflineTrainer,
    init: Callable[[jax.Array], Run],
    *,
    example: Any,
    settings: dict[str, object],
    obs_shape: tuple[int, ...],
    name: str,
    title: str,
    facts: dict[str, object],
) -> int:
    agent: Any = trainer.agent
    from_log = isinstance(trainer, OfflineTrainer)
    unit = "updates" if from_log else "environment steps"
    folder = args.out or default_folder(name, latest=args.resume)
    replaces = prepare_folder(folder)
    flags = {"--env": args.env, "--seeds": args.seeds, "--steps": trainer.steps}
    checkpoints = Checkpoints(folder, trainer, {"the command": facts["command"]} | flags | settings)
    if not args.resume:
        checkpoints.refuse_to_replace_unfinished()
    print(f"{title}. Compiling...", flush=True)
    began = time.perf_counter()
    # One seed at a time: `init` runs once, and compiles several times faster without `vmap`.
    start = Progress.start([init(jax.random.key(seed)) for seed in range(args.seeds)])
    progress = (args.resume and checkpoints.load(start, example)) or start
    if progress is not start:
        print(f"Resuming the run in {folder}, {progress.done / trainer.iterations:.0%} done.")
    elif replaces:
        print(f"This run will replace the earlier one in {folder}.")
    elif args.resume:
        print(f"There is no checkpoint in {folder} yet, so this starts from the beginning.")

    with deferred_interrupt() as stop:
        for progress in drive(trainer, progress, arena, bar=True):  # noqa: B020 (it goes on from it)
            if stop.is_set():
                break
            checkpoints.save(progress, unless_within=args.checkpoint_every)
        checkpoints.save(progress)
        # After the save: a point at an interruption is no part of the run that is resumed.
        points = measured(trainer, progress, arena).points
        interrupted = progress.done < trainer.iterations
        # Choosing by the environment would make an offline result depend on more than the log.
        params, policy_steps = keep(points, best=not from_log)
        returns = arena.mean_returns(agent, params, EPISODES, final=True) if arena else None
        summary = {
            **facts,
            "agent": name_of(agent),
            "env": args.env,
            "seeds": args.seeds,
            "steps": points[-1].step,
            "interrupted": interrupted,
            "seconds": round(time.perf_counter() - began, 1),
            "policy_step": policy_steps,
            "final_return": None if returns is None else returns.tolist(),
        }
        policy = Policy(
            args.env, obs_shape, agent.network, params, agent_name=name_of(agent), offline=from_log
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
    arena = gymnasium_arena(name) if policy.offline else compiled_arena(name)
    network = policy.network
    actions = network._bounds if isinstance(network, Actor) else Choices(network.num_actions)
    if policy.obs_shape != arena.obs_shape or not actions.within(arena.actions):
        raise InputError(
            f"the policy is for observations of shape {policy.obs_shape} and {actions}, "
            f"but {name} has {arena.obs_shape} and {arena.actions}."
        )
    returns = arena.mean_returns(agent_of(policy), policy.params, args.episodes, final=True)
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
