"""What `train` and `offline` share: a run from its settings to the files in its folder."""

import argparse
import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxreplay._common.signals import stop_flag
from jaxreplay_agents._base.errors import EXIT_INTERRUPTED, InputError, as_input_error
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli import outputs
from jaxreplay_agents._cli.job import Job
from jaxreplay_agents._cli.metrics import EARLIER_METRICS, MetricsLog, require_tensorboard
from jaxreplay_agents._cli.record import (
    CHECKPOINT,
    COMMAND,
    STARTED,
    Record,
    arguments_of,
    refuse_another_run,
    write_start,
)
from jaxreplay_agents._cli.results import final_policy, print_summary, summarize
from jaxreplay_agents._cli.resume import Checkpoints, checkpoint_record, read_record
from jaxreplay_agents._training.driver import Progress, drive, with_point


def fit(args: argparse.Namespace, job: Job) -> int:
    """Trains, writes the run's files, and returns the exit status."""
    _check_before_writing(args, job)
    record = _record_of(args, job)
    folder = args.out or outputs.new_folder(job.folder_name)
    has_policy = outputs.prepare_folder(folder)
    _refuse_to_lose_a_run(folder, args, job, has_policy)
    replaces = has_policy and job.saved is None
    _announce(folder, args, job, replaces)

    began = time.perf_counter()
    seeds = range(args.seed, args.seed + args.seeds)
    checkpoints = Checkpoints(folder, job.trainer, record, job.example)
    metrics = MetricsLog(folder, seeds, tensorboard=args.tensorboard, replaces=replaces)
    with _running_in(folder, record, is_new=job.saved is None), contextlib.closing(metrics):
        progress = _first_progress(job, seeds, folder, checkpoints)

        # In the middle of a chunk, an interrupt would lose the donated run.
        with stop_flag() as stop:
            progress, failure = _train(
                job, progress, checkpoints, metrics, stop, args.checkpoint_every
            )
            # This follows the save, since a point at an interruption is no part of a resumed run.
            progress = with_point(job.trainer, progress, job.curve)
            policy = final_policy(args, job, progress)
            summary = summarize(job, progress, policy, began)
            outputs.write_run(
                folder, policy, progress.points, summary, title=job.title, unit=job.unit
            )
            metrics.write(progress.points)
            (folder / EARLIER_METRICS).unlink(missing_ok=True)

    if failure is not None:
        print(f"A write failed after {summary['steps']:,} {job.unit}. The policy is in {folder}")
        raise failure
    print_summary(summary, seeds, job.unit)
    print(f"Wrote the policy, metrics, learning curve and summary to {folder}")
    return EXIT_INTERRUPTED if summary["interrupted"] else 0


def _check_before_writing(args: argparse.Namespace, job: Job) -> None:
    """Raises for what would otherwise fail only after a folder has been made."""
    if args.tensorboard:
        require_tensorboard()
    with as_input_error():  # The network's settings must suit the observations.
        batch = jax.tree.map(lambda one: jax.ShapeDtypeStruct((1, *one.shape), one.dtype), job.obs)
        jax.eval_shape(job.trainer.agent.init, jax.random.key(0), batch)


def _record_of(args: argparse.Namespace, job: Job) -> Record:
    """Returns this run's record. Raises if that is not the run which is resumed."""
    flags = {
        COMMAND: job.facts["command"],
        "--env": args.env,
        "--seed": args.seed,
        "--seeds": args.seeds,
        "--low": args.low,
        "--high": args.high,
        "--keep-last-row": args.keep_last_row,
        "--image-size": args.image_size,
        **job.flags,
    }
    if job.resumed is not None:
        settings = dict(job.settings)
        if job.smaller_buffer is not None:
            del settings["capacity"]  # It may grow.
        refuse_another_run(job.resumed, flags, settings)
    return Record(arguments_of(args), flags, job.settings)


def _refuse_to_lose_a_run(
    folder: Path, args: argparse.Namespace, job: Job, has_policy: bool
) -> None:
    """Raises if this run would replace one in the folder that the user means to keep."""
    if args.resume:
        if has_policy and job.resumed is None:
            raise InputError(
                f"the run in {folder} has no checkpoint to go on from. Start from its policy with "
                "--init, or leave out --resume to replace it."
            )
        return
    read_record(folder)  # It raises if a file of the user's has the name of a record.
    record = checkpoint_record(folder)
    if record is not None and not record.finished:
        raise InputError(
            f"{folder} holds an unfinished run. Pass --resume to go on with it, or delete "
            f"{folder / CHECKPOINT} to start anew."
        )


def _announce(folder: Path, args: argparse.Namespace, job: Job, replaces: bool) -> None:
    """Prints what is about to happen."""
    if job.settings.get("channels_first"):
        print(f"Images in {shape_of(job.obs)} are read with their channels first.")
    if replaces:
        print(f"This run will replace the earlier one in {folder}.")
    elif args.resume and job.saved is None:
        print(f"There is no checkpoint in {folder} yet, so this starts from the beginning.")
    print(f"{job.title}. Compiling...", flush=True)


@contextlib.contextmanager
def _running_in(folder: Path, record: Record, *, is_new: bool) -> Iterator[None]:
    """Clears the folder's working space before and after the block.

    A new run is recorded at once, in case it is killed before its first checkpoint.
    """
    outputs.remove_storage(folder)
    if is_new:
        write_start(folder, record)
    try:
        yield
    except InputError:
        (folder / STARTED).unlink(missing_ok=True)  # It would only fail again.
        raise
    finally:
        outputs.remove_storage(folder)


def _first_progress(job: Job, seeds: range, folder: Path, checkpoints: Checkpoints) -> Progress:
    """Returns where training begins, which is at the checkpoint if the run has one."""
    # The seeds take turns, since `init` runs once and compiles several times faster without `vmap`.
    progress = Progress.start([job.init(seed, folder) for seed in seeds])
    if job.saved is None:
        return with_point(job.trainer, progress, job.curve) if job.measures_start else progress

    progress = checkpoints.load(job.saved, progress, job.smaller_buffer)
    if job.trainer.steps > job.saved.settings["steps"]:
        print(f"It is extended to {job.trainer.steps:,} {job.unit}, and its schedules stretch.")
        checkpoints.save(progress)  # The new length then holds, however soon the run stops.
    share = progress.done / job.trainer.iterations
    print(f"Resuming the run in {folder}, {share:.0%} done.", flush=True)
    return progress


def _train(
    job: Job,
    start: Progress,
    checkpoints: Checkpoints,
    metrics: MetricsLog,
    stop: threading.Event,
    seconds_between_checkpoints: float,
) -> tuple[Progress, OSError | None]:
    """Returns how far training came, and the error of a failed write, if one ended it.

    That error is not raised, since it must not cost the policy.
    """

    def try_to_write(progress: Progress, unless_within: float) -> OSError | None:
        try:
            metrics.write(progress.points)
            checkpoints.save(progress, unless_within=unless_within)
        except OSError as error:
            return error
        return None

    progress = start
    for progress in drive(job.trainer, start, job.curve, bar=True):
        if stop.is_set():
            break
        failure = try_to_write(progress, unless_within=seconds_between_checkpoints)
        if failure is not None:
            return progress, failure
    return progress, try_to_write(progress, unless_within=0)
