"""Runs the benchmarks, records the results, and rewrites their tables and their plot.

Results are recorded for each kind of device and each JAX, and a run replaces only its own. Name
some benchmarks to run only those, or pass `--redraw` to run none. `service` runs only if named.
"""

import importlib
import json
import sys

import jax
import pages
from matplotlib.figure import Figure
from race import Result, machine

BENCHMARKS = [
    "cycle",
    "kernels",
    "loops",
    "trajectory",
    "stateful",
    "dqn",
    "growth",
    "saving",
    "sequences",
    "uses",
    "chunks",
    "goals",
    "actors",
    "storage",
    "memory",
    "tokens",
    "adapter",
    "brax_queue",
]


def measure(names: list[str]) -> list[Result]:
    """Returns the results of the named benchmarks, and prints each as it comes."""
    results = []
    for name in names:
        for result in importlib.import_module(name).results():
            print(result, flush=True)
            results.append(result)
    return results


def record(results: list[Result], *, keep_others: bool) -> None:
    """Writes the results to the file of this device and JAX, with four significant digits."""
    version = ".".join(jax.__version__.split(".")[:2])
    file = pages.RESULTS / f"{jax.default_backend()}-jax-{version}.json"
    if file.exists():
        earlier = [Result(*row) for row in json.loads(file.read_bytes())["results"]]
        if not keep_others:  # The service's are from a run of their own.
            earlier = [result for result in earlier if result.case.startswith("Service")]
        latest = {(result.case, result.peer): result for result in earlier + results}
        results = list(latest.values())
    lines = []
    for result in results:
        row = [float(f"{value:.4g}") if isinstance(value, float) else value for value in result]
        lines.append(json.dumps(row, ensure_ascii=False))
    rows = ",\n".join(lines)
    file.write_text(f'{{"machine": "{machine()}", "results": [\n{rows}\n]}}\n', encoding="utf-8")


def plot(runs: pages.Runs) -> Figure:
    """Returns a bar chart of our time over the peer's, with a bar for each comparison and run."""
    timed = [
        comparison
        for comparison, result in pages.all_comparisons(runs).items()
        if result.unit in pages.TIME_UNITS
    ]
    figure = Figure(figsize=(11, 1.6 + 0.33 * len(timed)), layout="constrained")
    axes = figure.subplots()
    bar_height = 0.8 / len(runs)
    for number, (name, run) in enumerate(runs.items()):
        offset = (number + 0.5) * bar_height - 0.4
        positions = [row + offset for row, comparison in enumerate(timed) if comparison in run]
        ratios = [run[comparison].ratio for comparison in timed if comparison in run]
        axes.barh(positions, ratios, bar_height, label=name)
    axes.axvline(1, color="0.6", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(timed)), [f"{case} / {peer}" for case, peer in timed])
    axes.set(xlabel="our time over theirs: shorter is better", ylim=(len(timed) - 0.5, -0.5))
    figure.legend(loc="outside upper right", frameon=False)
    return figure


def main() -> None:
    names = sys.argv[1:] or BENCHMARKS
    if names != ["--redraw"]:
        record(measure(names), keep_others=names != BENCHMARKS)
    pages.write_timings()
    plot(pages.recorded_runs()).savefig(pages.RESULTS / "times.png", dpi=100)


if __name__ == "__main__":
    main()
