"""Runs every benchmark, keeps the results, and redraws the table and plot of docs/performance.md.

Results are kept for each kind of device and each JAX, and a run replaces only its own. Name
some benchmarks to run only those, or pass `--redraw` to run none.
"""

import importlib
import json
import re
import sys
from pathlib import Path

import jax
from matplotlib.figure import Figure
from race import Result, machine, newest_first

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
    "storage",
    "memory",
    "tokens",
    "adapter",
    "brax_queue",
]
RESULTS, DOCS = Path(__file__).with_name("results"), Path(__file__).parent.parent / "docs"

Runs = dict[str, dict[tuple[str, str], Result]]  # By machine, and then by case and peer.


def measure(names: list[str]) -> None:
    results = []
    for name in names:
        for result in importlib.import_module(name).results():
            print(result, flush=True)
            results.append([float(f"{x:.4g}") if isinstance(x, float) else x for x in result])
    version = ".".join(jax.__version__.split(".")[:2])
    RESULTS.mkdir(exist_ok=True)
    file = RESULTS / f"{jax.default_backend()}-jax-{version}.json"
    if names != BENCHMARKS and file.exists():
        earlier = json.loads(file.read_bytes())
        results = list({(row[0], row[3]): row for row in earlier["results"] + results}.values())
    rows = ",\n".join(json.dumps(row, ensure_ascii=False) for row in results)
    file.write_text(f'{{"machine": "{machine()}", "results": [\n{rows}\n]}}\n', encoding="utf-8")


def kept() -> Runs:
    runs = [json.loads(file.read_bytes()) for file in newest_first(RESULTS)]
    return {
        run["machine"]: {
            (result.case, result.peer): result for result in map(Result._make, run["results"])
        }
        for run in runs
    }


def table(runs: Runs) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def cell(result: Result | None) -> str:
        if result is None:
            return "not measured"
        ratio = f"**{result.shown_ratio}**"
        floor = f"; floor {number(result.floor)}" if result.floor else ""
        return f"{ratio} ({number(result.ours)} / {number(result.theirs)} {result.unit}{floor})"

    rows = [["Case", "Against", *runs], ["---"] * (2 + len(runs))]
    for key in _cases(runs):
        rows.append([*key, *(cell(run.get(key)) for run in runs.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def plot(runs: Runs) -> Figure:
    cases = {key: first for key, first in _cases(runs).items() if first.unit in ("µs", "ms", "s")}
    figure = Figure(figsize=(8, 1.6 + 0.33 * len(cases)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(runs)
    for i, (name, run) in enumerate(runs.items()):
        bars = {y - 0.4 + (i + 0.5) * height: run[key] for y, key in enumerate(cases) if key in run}
        axes.barh(list(bars), [result.ratio for result in bars.values()], height, label=name)
    axes.axvline(1, color="0.6", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(cases)), [f"{case} / {peer}" for case, peer in cases])
    axes.set(xlabel="our time over theirs: shorter is better", ylim=(len(cases) - 0.5, -0.5))
    figure.legend(loc="outside upper right", frameon=False)
    return figure


def _cases(runs: Runs) -> dict[tuple[str, str], Result]:
    fullest_first = sorted(runs.values(), key=len, reverse=True)
    return {key: result for run in fullest_first for key, result in run.items()}


def main() -> None:
    if sys.argv[1:] != ["--redraw"]:
        measure(sys.argv[1:] or BENCHMARKS)
    runs, page = kept(), DOCS / "performance.md"
    between = r"(?s)(?<=<!-- results -->\n).*(?=<!-- end -->)"
    text = re.sub(between, lambda _: f"\n{table(runs)}\n", page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    plot(runs).savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
