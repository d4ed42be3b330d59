"""What a run comes to: the policy to keep, the summary, and the lines that report on it."""

import argparse
import time
from collections.abc import Sequence

import numpy as np

from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.observations import shape_of
from jaxreplay_agents._cli.job import Job
from jaxreplay_agents._learners.agent import network_of
from jaxreplay_agents._learners.bc import horizon_of
from jaxreplay_agents._training.driver import Progress
from jaxreplay_agents._training.evaluators import EPISODES
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.policy import Policy


def final_policy(args: argparse.Namespace, job: Job, progress: Progress) -> Policy:
    """Returns the policy to keep, which is an online run's best and an offline run's last."""
    return Policy(
        args.env,
        shape_of(job.obs),
        network_of(job.trainer.agent),
        progress.runs.params if progress.best is None else progress.best.params,
        agent_name=job.facts["agent"],
        offline=isinstance(job.trainer, OfflineTrainer),
        limits=job.limits,
        gymnasium=isinstance(job.trainer, GymnasiumTrainer),
        first_seed=args.seed,
        horizon=horizon_of(job.trainer.agent),
    )


def summarize(job: Job, progress: Progress, policy: Policy, began: float) -> JsonObject:
    """Evaluates the policy, and returns the summary. `began` is from `time.perf_counter`."""
    last = progress.points[-1]
    policy_steps = [last.step] * policy.num_seeds
    if progress.best is not None:
        policy_steps = progress.best.step.tolist()
    returns = None
    evaluator = job.curve.evaluator
    if evaluator is not None:
        agent = job.trainer.agent
        returns = evaluator.mean_returns(agent, policy.params, EPISODES, final=True).tolist()
    summary = {
        **job.facts,
        "env": policy.env_name,
        "seed": policy.first_seed,
        "seeds": policy.num_seeds,
        "steps": last.step,
        "interrupted": progress.done < job.trainer.iterations,
        "seconds": round(time.perf_counter() - began, 1),
        "policy_step": policy_steps,
        "final_return": returns,
        "settings": job.settings,
    }
    if "holdout_loss" in last.figures:
        summary["holdout_loss"] = last.figures["holdout_loss"].tolist()
    return summary


def print_summary(summary: JsonObject, seeds: range, unit: str) -> None:
    """Prints how a run ended, and its scores."""
    if summary["interrupted"]:
        print(f"Interrupted after {summary['steps']:,} {unit}. Add --resume to go on.")
    if "holdout_loss" in summary:
        _print_by_seed("Loss on the held-out episodes", seeds, summary["holdout_loss"], ".4g")
    if summary["final_return"] is not None:
        print_returns(summary["env"], EPISODES, seeds, summary["final_return"])


def print_returns(env_name: str, episodes: int, seeds: range, returns: Sequence[float]) -> None:
    """Prints each seed's mean return."""
    title = f"Mean greedy return over {episodes} episodes of {env_name}"
    _print_by_seed(title, seeds, returns, ".2f")


def _print_by_seed(title: str, seeds: range, values: Sequence[float], style: str) -> None:
    print(f"{title}:")
    for seed, value in zip(seeds, values, strict=True):
        print(f"  seed {seed}: {value:{style}}")
    if len(values) > 1:
        print(f"  median: {np.median(values):{style}}")
