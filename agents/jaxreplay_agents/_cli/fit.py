"""What `train` and `offline` share: a run from its settings to the files in its folder."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay_agents._base.errors import INTERRUPTED, as_input_error
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli.outputs import prepare_folder, write_run
from jaxreplay_agents._cli.resume import Checkpoints
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._learners.policy import Policy
from jaxreplay_agents._training import driver
from jaxreplay_agents._training.evaluators import EPISODES, Evaluator
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.run import Run

CHANNELS_FIRST = "channel-first images"  # Earlier releases did not record it.


class Job(NamedTuple):
    title: str
    folder: Path
    trainer: driver.Trainer
    init: Callable[[int], Run]  # From a seed.
    evaluator: Evaluator | None
    obs: Any  # The shapes and dtypes of one observation.
    example: Any  # For loading the buffer.
    settings: Settings
    flags: dict[str, Any]  # What else decides the result, and so cannot change on resuming.
    facts: dict[str, Any]  # For the summary.
    limits: Any = None  # For the policy.


def fit(args: argparse.Namespace, job: Job) -> int:
    """Trains, writes the run's files, and returns the exit status."""
    trainer, folder, evaluator, shape = job.trainer, job.folder, job.evaluator, shape_of(job.obs)
    agent: Any = trainer.agent
    from_log = isinstance(trainer, OfflineTrainer)
    unit = "updates" if from_log else "environment steps"
    with as_input_error():  # The network's settings must suit the observations.
        rows = jax.tree.map(lambda one: jax.ShapeDtypeStruct((1, *one.shape), one.dtype), job.obs)
        jax.eval_shape(agent.init, jax.random.key(0), rows)
    replaces = prepare_folder(folder)
    flags = {"the command": job.facts["command"], "--env": args.env, "--seeds": args.seeds}
    flags |= {"--steps": trainer.steps} | job.flags
    if job.settings.get("channels_first"):
        flags[CHANNELS_FIRST] = True
        print(f"Observations of shape {shape} are read as images with their channels first.")
    checkpoints = Checkpoints(folder, trainer, flags, job.settings)
    if args.resume:
        checkpoints.refuse_another_run()
    else:
        checkpoints.refuse_to_replace_unfinished()
    print(f"{job.title}. Compiling...", flush=True)
    began = time.perf_counter()
    # One seed at a time: `init` runs once, and compiles several times faster without `vmap`.
    start = driver.Progress.start([job.init(seed) for seed in range(args.seeds)])
    progress = (args.resume and checkpoints.load(start, job.example)) or start
    if progress is not start:
        print(f"Resuming the run in {folder}, {progress.done / trainer.iterations:.0%} done.")
    elif replaces:
        print(f"This run will replace the earlier one in {folder}.")
    elif args.resume:
        print(f"There is no checkpoint in {folder} yet, so this starts from the beginning.")

    with driver.deferred_interrupt() as stop:
        progress, failure = _train(job, progress, checkpoints, stop, args.checkpoint_every)
        # After the save: a point at an interruption is no part of the run that is resumed.
        points = driver.measured(trainer, progress, evaluator).points
        interrupted = progress.done < trainer.iterations
        # Choosing by the environment would make an offline result depend on more than the log.
        params, policy_steps = driver.keep(points, best=not from_log)
        returns = evaluator.mean_returns(agent, params, EPISODES, final=True) if evaluator else None
        summary = {
            **job.facts,
            "env": args.env,
            "seeds": args.seeds,
            "steps": points[-1].step,
            "interrupted": interrupted,
            "seconds": round(time.perf_counter() - began, 1),
            "policy_step": policy_steps,
            "final_return": None if returns is None else returns.tolist(),
            "settings": job.settings,
        }
        origin: Any = {"offline": from_log, "gymnasium": isinstance(trainer, GymnasiumTrainer)}
        origin |= {"limits": job.limits}
        policy = Policy(
            args.env, shape, agent.network, params, agent_name=job.facts["agent"], **origin
        )
        write_run(folder, policy, points, summary, title=job.title, unit=unit)

    if failure:
        print(f"A checkpoint failed after {points[-1].step:,} {unit}. The policy is in {folder}")
        raise failure
    if interrupted:
        print(f"Interrupted after {points[-1].step:,} {unit}. Add --resume to go on.")
    if returns is not None:
        report(args.env, returns, EPISODES)
    print(f"Wrote the policy, metrics, learning curve and summary to {folder}")
    return INTERRUPTED if interrupted else 0


def _train(
    job: Job, start: driver.Progress, checkpoints: Checkpoints, stop: Any, every: float
) -> tuple[driver.Progress, OSError | None]:
    """Returns how far it came. A checkpoint that fails ends it, but must not cost the policy."""

    def save(progress: driver.Progress, **when: float) -> OSError | None:
        try:
            checkpoints.save(progress, **when)
        except OSError as error:
            return error
        return None

    progress = start
    for progress in driver.drive(job.trainer, start, job.evaluator, bar=True):
        if stop.is_set():
            break
        if failure := save(progress, unless_within=every):
            return progress, failure
    return progress, save(progress)


def report(env_name: str, returns: np.ndarray, episodes: int) -> None:
    print(f"Mean greedy return over {episodes} episodes of {env_name}:")
    for seed, value in enumerate(returns):
        print(f"  seed {seed}: {value:.2f}")
    if len(returns) > 1:
        print(f"  median: {np.median(returns):.2f}")
