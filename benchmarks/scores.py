"""Trains the agents with their defaults, and writes their scores to docs/agents.md.

    JAXREPLAY_DATA=folder python benchmarks/scores.py [WORD ...]

With words, it runs only the commands that contain one, and keeps the other rows. The folder has
d3rlpy's logs in `control/`. It needs the extras gymnax and atari, and Gymnasium's mujoco.
"""

import csv
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pages

PAGE = Path(__file__).parent.parent / "docs" / "agents.md"
HEADER = "| `jaxreplay ...` | Steps | Target | Score | Reached after | Time | Memory |"
SEEDS = 5

# Each command, and the return that it should reach. Those without one are there for comparison.
SCORED = {
    "train --agent sac --env Pendulum-v1": -170,
    "train --agent sac --env Pendulum-v1 --offline-data pendulum.h5": -170,
    "train --agent td3 --env Pendulum-v1": -170,
    "train --agent rainbow --env Acrobot-v1": -90,
    "train --agent rainbow --env MountainCar-v0": -120,
    "train --agent r2d2 --env MemoryChain-bsuite": 1,
    "train --agent dqn --env MemoryChain-bsuite": None,
    "train --agent sac --env InvertedPendulum-v5": 950,
    "offline pendulum.h5 --env Pendulum-v1": -180,
    "offline pendulum_random.h5 --env Pendulum-v1": -250,
    "offline pendulum.h5 --env Pendulum-v1 --agent iql": -180,
    "offline pendulum_random.h5 --env Pendulum-v1 --agent iql": -250,
}
# One seed, for its cost alone: learning a game takes millions of steps.
TIMED = ["train --env ALE/Pong-v5 --steps 20000"]


class Outcome(NamedTuple):
    summary: dict[str, Any]
    curve: list[dict[str, str]]
    processor_seconds: float
    peak_bytes: int


def run(command: str, seeds: int, keep_in: str | None = None) -> Outcome:
    """Runs a command of jaxreplay in a child process, and returns what it wrote and cost."""

    def located(word: str) -> str:
        if not word.endswith(".h5"):
            return word
        if "JAXREPLAY_DATA" not in os.environ:
            sys.exit(f"Set JAXREPLAY_DATA to a folder that has control/{word}.")
        return str(Path(os.environ["JAXREPLAY_DATA"], "control", word))

    with tempfile.TemporaryDirectory() as scratch:
        out = keep_in or scratch
        words = [*map(located, command.split()), "--seeds", str(seeds), "--out", out]
        child = subprocess.Popen([sys.executable, "-m", "jaxreplay_agents", *words])
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"jaxreplay {command} failed.")
        return Outcome(
            json.loads(Path(out, "summary.json").read_text()),
            list(csv.DictReader(Path(out, "metrics.csv").read_text().splitlines())),
            usage.ru_utime + usage.ru_stime,
            usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        )


def steps_to_reach(target: float, curve: list[dict[str, str]]) -> float:
    """Returns the median, over the seeds, of the first step whose return is at least `target`."""
    first = dict.fromkeys((point["seed"] for point in curve), math.inf)
    for point in curve:
        if float(point["greedy_return"]) >= target:
            first[point["seed"]] = min(first[point["seed"]], int(point["step"]))
    return statistics.median(first.values())


def table_row(command: str) -> str:
    """Runs a command, and returns its line of the table."""
    summary, curve, seconds, peak_bytes = run(command, SEEDS if command in SCORED else 1)
    returns = summary["final_return"]
    median = statistics.median(returns)
    score = f"{median:.1f} ({min(returns):.1f} to {max(returns):.1f})"
    time = f"{seconds:,.0f} s"

    target = SCORED.get(command)
    goal = ""
    reached = ""
    if target is not None:
        goal = str(target)
        steps = steps_to_reach(target, curve)
        reached = "never" if math.isinf(steps) else f"{steps:,}"
        if not median >= target:  # A median of NaN misses too.
            score = f"**{score}, missed**"
    if command in TIMED:
        score = ""
        time += f", or {summary['steps'] / seconds:.0f} steps a second"

    memory = f"{peak_bytes / 1e9:.1f} GB"
    cells = [f"`{command}`", f"{summary['steps']:,}", goal, score, reached, time, memory]
    return f"| {' | '.join(cells)} |"


def write_row(new_line: str) -> None:
    """Puts a line into the page's table, in place of any earlier one for the same command."""
    _, table, _ = pages.split_page(PAGE, "scores")
    lines = [*table.splitlines(), new_line]
    by_command = {line.split("`")[1]: line for line in lines if "`" in line}
    rows = [by_command[command] for command in [*SCORED, *TIMED] if command in by_command]
    pages.write_section(PAGE, "scores", "\n".join([HEADER, "|---" * 7 + "|", *rows]))


def main() -> None:
    words = sys.argv[1:] or [""]
    commands = [each for each in [*SCORED, *TIMED] if any(word in each for word in words)]
    if not commands:
        sys.exit(f"No command contains {' or '.join(words)}.")
    for command in commands:
        line = table_row(command)
        print(line, flush=True)
        write_row(line)


if __name__ == "__main__":
    main()
