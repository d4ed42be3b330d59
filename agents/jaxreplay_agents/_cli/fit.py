"""What `train` and `offline` share: a run from its settings to the files in its folder."""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._common.signals import stop_flag
from jaxreplay_agents._base.errors import INTERRUPTED, InputError, as_input_error
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli import outputs
from jaxreplay_agents._cli.metrics import EARLIER_METRICS, MetricsLog, require_tensorboard
from jaxreplay_agents._cli.record import (
    CHECKPOINT,
    STARTED,
    Record,
    arguments_of,
    checkpoint_record,
    read_record,
    refuse_another_run,
    write_start,
)
from jaxreplay_agents._cli.resume import Checkpoints
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._training import driver
from jaxreplay_agents._training.curve import Curve
from jaxreplay_agents._training.evaluators import EPISODES
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.policy import Policy
from jaxreplay_agents._training.run import Run


class Job(NamedTuple):
    title: str
    name: str  # For a new folder, if the command names none.
    trainer: driver.Trainer
    init: Callable[[int, Path], Run]  # From a seed and the run's folder.
    curve: Curve
    obs: Any  # The shapes and dtypes of one observation.
    example: Any  # For loading the buffer.
    settings: Settings
    flags: dict[str, Any]  # What else decides the result, and so cannot change on resuming.
    facts: dict[str, Any]  # For the summary.
    resumed: Record | None  # The record of the run that it goes on with.
    smaller_buffer: Any = None  # That run's buffer, if the trainer's has grown.
    limits: Any = None  # For the policy.
    measures_start: bool = False  # Whether the curve has a point before any training.

    @property
    def unit(self) -> str:
        return "updates" if isinstance(self.trainer, OfflineTrainer) else "environment steps"


def find_resumed(args: argparse.Namespace, name: str | None) -> Record | None:
    """Returns the record that `--resume` goes on from. Without `--out`, it picks the folder too."""
    if args.resume and args.out is None and name is not None:
        args.out = outputs.latest_folder(name)
    return read_record(args.out) if args.resume and args.out else None


def fit(args: argparse.Namespace, job: Job) -> int:
    """Trains, writes the run's files, and returns the exit status."""
    _check(args, job)
    record = _record_of(args, job)
    folder = args.out or outputs.new_folder(job.name)
    saved = job.resumed if job.resumed and job.resumed.done is not None else None
    replaces = _claim(folder, args, job) and saved is None
    if job.settings.get("channels_first"):
        print(f"Images in {shape_of(job.obs)} are read with their channels first.")
    if replaces:
        print(f"This run will replace the earlier one in {folder}.")
    elif args.resume and saved is None:
        print(f"There is no checkpoint in {folder} yet, so this starts from the beginning.")
    print(f"{job.title}. Compiling...", flush=True)

    began = time.perf_counter()
    seeds = range(args.seed, args.seed + args.seeds)
    checkpoints = Checkpoints(folder, job.trainer, record, job.example)
    metrics = MetricsLog(folder, seeds, tensorboard=args.tensorboard, replaces=replaces)
    with _begun(folder, record if saved is None else None), contextlib.closing(metrics):
        # One seed at a time: `init` runs once, and compiles several times faster without `vmap`.
        progress = driver.Progress.start([job.init(seed, folder) for seed in seeds])
        if saved is not None:
            progress = _resume(job, saved, progress, checkpoints)
            share = progress.done / job.trainer.iterations
            print(f"Resuming the run in {folder}, {share:.0%} done.", flush=True)
        elif job.measures_start:
            progress = driver.measured(job.trainer, progress, job.curve)

        # In the middle of a chunk, an interrupt would lose the donated run.
        with stop_flag() as stop:
            progress, failure = _train(job, progress, checkpoints, metrics, stop, args)
            # After the save: a point at an interruption is no part of the run that is resumed.
            progress = driver.measured(job.trainer, progress, job.curve)
            policy, summary = _results(args, job, progress, began)
            outputs.write_run(
                folder, policy, progress.points, summary, title=job.title, unit=job.unit
            )
            metrics.write(progress.points)
            (folder / EARLIER_METRICS).unlink(missing_ok=True)

    if failure:
        print(f"A write failed after {summary['steps']:,} {job.unit}. The policy is in {folder}")
        raise failure
    if summary["interrupted"]:
        print(f"Interrupted after {summary['steps']:,} {job.unit}. Add --resume to go on.")
    if "holdout_loss" in summary:
        report("Loss on the held-out episodes", seeds, summary["holdout_loss"], ".4g")
    if summary["final_return"] is not None:
        report_returns(args.env, EPISODES, seeds, summary["final_return"])
    print(f"Wrote the policy, metrics, learning curve and summary to {folder}")
    return INTERRUPTED if summary["interrupted"] else 0


def _check(args: argparse.Namespace, job: Job) -> None:
    """Raises for what would fail only after a folder has been made."""
    if args.tensorboard:
        require_tensorboard()
    with as_input_error():  # The network's settings must suit the observations.
        rows = jax.tree.map(lambda one: jax.ShapeDtypeStruct((1, *one.shape), one.dtype), job.obs)
        jax.eval_shape(job.trainer.agent.init, jax.random.key(0), rows)


def _record_of(args: argparse.Namespace, job: Job) -> Record:
    """Returns this run's record. It raises if that is not the run which is resumed."""
    flags = {"the command": job.facts["command"], "--env": args.env}
    flags |= {"--seed": args.seed, "--seeds": args.seeds, "--low": args.low, "--high": args.high}
    flags |= job.flags
    if job.resumed is not None:
        settings = dict(job.settings)
        if job.smaller_buffer is not None:
            del settings["capacity"]
        refuse_another_run(job.resumed, flags, settings)
    return Record(arguments_of(args), flags, job.settings)


def _claim(folder: Path, args: argparse.Namespace, job: Job) -> bool:
    """Raises unless the run may write to this folder. Returns whether a policy is there."""
    has_policy = outputs.prepare_folder(folder)
    if args.resume:
        if has_policy and job.resumed is None:
            raise InputError(
                f"the run in {folder} has no checkpoint to go on from. Start from its policy with "
                "--init, or leave out --resume to replace it."
            )
        return has_policy
    read_record(folder)  # It raises if a file of the user's has the name of a record.
    if (record := checkpoint_record(folder)) and not record.finished:
        raise InputError(
            f"{folder} holds an unfinished run. Pass --resume to go on with it, or delete "
            f"{folder / CHECKPOINT} to start anew."
        )
    return has_policy


@contextlib.contextmanager
def _begun(folder: Path, new_run: Record | None) -> Iterator[None]:
    """Around a run. A new one is recorded at once, in case it is killed before a checkpoint."""
    outputs.remove_storage(folder)
    if new_run is not None:
        write_start(folder, new_run)
    try:
        yield
    except InputError:
        (folder / STARTED).unlink(missing_ok=True)  # It would only fail again.
        raise
    finally:
        outputs.remove_storage(folder)


def _resume(
    job: Job, saved: Record, fresh: driver.Progress, checkpoints: Checkpoints
) -> driver.Progress:
    progress = checkpoints.load(saved, fresh, job.smaller_buffer)
    if job.trainer.steps > saved.settings["steps"]:
        print(f"It is extended to {job.trainer.steps:,} {job.unit}, and its schedules stretch.")
        checkpoints.save(progress)  # So that the new length holds, however soon it stops.
    return progress


def _train(
    job: Job,
    start: driver.Progress,
    checkpoints: Checkpoints,
    metrics: MetricsLog,
    stop: Any,
    args: argparse.Namespace,
) -> tuple[driver.Progress, OSError | None]:
    """Returns how far it came. A write that fails ends it, but must not cost the policy."""

    def write(progress: driver.Progress, **when: float) -> OSError | None:
        try:
            metrics.write(progress.points)
            checkpoints.save(progress, **when)
        except OSError as error:
            return error
        return None

    progress = start
    for progress in driver.drive(job.trainer, start, job.curve, bar=True):
        if stop.is_set():
            break
        if failure := write(progress, unless_within=args.checkpoint_every):
            return progress, failure
    return progress, write(progress)


def _results(
    args: argparse.Namespace, job: Job, progress: driver.Progress, began: float
) -> tuple[Policy, dict[str, Any]]:
    """Returns the policy to keep, and the summary."""
    agent: Any = job.trainer.agent
    last = progress.points[-1]
    params, policy_steps = progress.runs.params, [last.step] * args.seeds
    if progress.best is not None:
        params, policy_steps = progress.best.params, progress.best.step.tolist()
    returns = None
    if evaluator := job.curve.evaluator:
        returns = evaluator.mean_returns(agent, params, EPISODES, final=True).tolist()
    summary = {
        **job.facts,
        "env": args.env,
        "seed": args.seed,
        "seeds": args.seeds,
        "steps": last.step,
        "interrupted": progress.done < job.trainer.iterations,
        "seconds": round(time.perf_counter() - began, 1),
        "policy_step": policy_steps,
        "final_return": returns,
        "settings": job.settings,
    }
    if "holdout_loss" in last.figures:
        summary["holdout_loss"] = last.figures["holdout_loss"].tolist()
    policy = Policy(
        args.env,
        shape_of(job.obs),
        agent.network,
        params,
        agent_name=job.facts["agent"],
        offline=isinstance(job.trainer, OfflineTrainer),
        limits=job.limits,
        gymnasium=isinstance(job.trainer, GymnasiumTrainer),
        first_seed=args.seed,
    )
    return policy, summary


def report_returns(env_name: str, episodes: int, seeds: range, returns: Sequence[float]) -> None:
    report(f"Mean greedy return over {episodes} episodes of {env_name}", seeds, returns, ".2f")


def report(title: str, seeds: range, values: Sequence[float], style: str) -> None:
    print(f"{title}:")
    for seed, value in zip(seeds, values, strict=True):
        print(f"  seed {seed}: {value:{style}}")
    if len(values) > 1:
        print(f"  median: {np.median(values):{style}}")
