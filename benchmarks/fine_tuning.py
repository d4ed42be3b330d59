"""Trains IQL on pendulum.h5, goes on online from its policy, and prints how far the return dips.

JAXREPLAY_DATA=folder python benchmarks/fine_tuning.py
"""

import statistics
import tempfile

from scores import SEEDS, run

OFFLINE = "offline pendulum.h5 --env Pendulum-v1 --agent iql"
ONLINE = [
    "--agent sac",
    "--agent sac --steps 4000",
    "--agent td3",
    "--agent sac --set anchor_weight=0",
]


def main() -> None:
    with tempfile.TemporaryDirectory() as start:
        offline = run(OFFLINE, SEEDS, keep_in=start)
        lines = [f"{OFFLINE}: {statistics.median(offline.summary['final_return']):.1f}"]
        for flags in ONLINE:
            curve = run(f"train --init {start} {flags} --set curve_points=40", SEEDS).curve
            returns = [float(point["greedy_return"]) for point in curve]
            first, last = statistics.median(returns[:SEEDS]), statistics.median(returns[-SEEDS:])
            lines.append(f"{flags}: first {first:.1f}, lowest {min(returns):.1f}, last {last:.1f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
