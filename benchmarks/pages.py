"""Writes the tables of docs/performance.md and benchmarks/README.md from the recorded results.

run.py and accelerators.py call it after they have measured. Run alone, it measures nothing.
"""

import json
from collections.abc import Iterable
from decimal import ROUND_DOWN, Context
from pathlib import Path
from typing import NamedTuple

from race import Result

BENCHMARKS = Path(__file__).parent
RESULTS = BENCHMARKS / "results"
COMPILER_RESULTS = RESULTS / "compilers"
MANUAL_PAGE = BENCHMARKS.parent / "docs" / "performance.md"
RESULTS_PAGE = BENCHMARKS / "README.md"

TIME_UNITS = ("µs", "ms", "s")
# A comparison is against a peer if it names one of these. The others are against our own code, a
# bare copy of the same bytes, or a limit.
PEERS = ("flashbax", "cpprb", "rejax", "TorchRL", "Brax", "NumPy", "Reverb", "echo", "Flight")

Comparison = tuple[str, str]  # A case, and what it is measured against.
Runs = dict[str, dict[Comparison, Result]]  # The results of each machine.

# The comparisons that the manual shows, with its words for each. It also shows every other one in
# which a peer is faster, under the name of its case.
MANUAL_ROWS = {
    ("Prioritized, 2^20", "flashbax"): "Prioritized cycle",
    ("Prioritized, 10,000, add 8, sample 64", "flashbax"): (
        "Prioritized cycle at capacity 10,000: add 8, sample 64"
    ),
    ("Prioritized, 16 buffers of 2^16", "flashbax"): (
        "Prioritized cycle over 16 buffers of 2^16, under `vmap`"
    ),
    ("Compiling the prioritized cycle", "flashbax"): "Compiling the prioritized cycle",
    ("Uniform, 2^20", "flashbax"): "Uniform cycle",
    ("Trajectories, prioritized, 2^20", "flashbax"): (
        "Prioritized cycle on the one-step transitions of 32 environments"
    ),
    ("Sequences, prioritized, 2^20", "flashbax"): "Prioritized cycle on 64 sequences of 16 records",
    ("Stateful, prioritized, single adds", "cpprb"): (
        "From Python: four single adds, a prioritized sample of 32, and an update"
    ),
    ("HostStorage, 512 Atari stacks", "cpprb"): (
        "From host memory: add 4 Atari frames, and sample 512 stacks to the device"
    ),
    ("DQN, 1 seed, an iteration", "rejax"): "An iteration of DQN on CartPole, with its network",
    ("Service, a small row in each add", "Reverb's TrajectoryWriter"): (
        "From another process: small rows, one at a time"
    ),
    ("Service, a small row in each add", "Reverb's older Writer"): "The same",
    ("Service, a small row in each add", "echo's queue"): "The same",
    ("Service, a frame row in each add", "Reverb's TrajectoryWriter"): (
        "From another process: Atari frames, one at a time"
    ),
    ("Service, a frame row in each add", "Reverb's older Writer"): "The same",
    ("Service, a frame row in each add", "echo's queue"): "The same",
    ("Service, 256 small rows in each add", "bare Flight, acknowledged"): (
        "From another process: 256 small rows at a time"
    ),
    ("Uniform, frames, 2^16", "flashbax"): "Uniform cycle on 32x32x3 frames, at capacity 2^16",
    ("16 buffers, prioritized, cond", "flashbax's cond"): (
        "Prioritized cycle over 16 buffers of 2^16, with the sample and update in a `lax.cond`"
    ),
    ("Learning before acting, uniform, 2^16", "flashbax"): (
        "Uniform cycle with the add last, at capacity 2^16"
    ),
    ("Stateful, uniform, single adds", "a NumPy ring"): (
        "From Python: four single adds, and a uniform sample of 32"
    ),
    ("HostStorage, 32 Atari stacks", "cpprb"): (
        "From host memory: add 4 Atari frames, and sample 32 stacks to the device"
    ),
    ("HostStorage, 512 Atari stacks", "cpprb, left in NumPy"): (
        "The same with 512 stacks, which only we send to the device"
    ),
    ("Service, 256 small rows in each add", "bare Flight, streamed and discarded"): (
        "From another process: 256 small rows at a time"
    ),
    ("Service, 256 frame rows in each add", "bare Flight, acknowledged"): (
        "From another process: 256 Atari frames at a time"
    ),
    ("Service, 256 frame rows in each add", "bare Flight, streamed and discarded"): "The same",
    ("Saving 1 GB", "NumPy"): "Saving a state of 1 GB",
    ("Loading 1 GB", "NumPy"): "Loading it",
}
LAUNCHES = "H100: kernel launches in a step"


class CompilerFigure(NamedTuple):
    """An amount that was read from a compiled program. Less is better."""

    table: str
    case: str
    ours: float
    limit: float | None
    flashbax: float | str | None = None

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.ours > self.limit


FiguresByVersion = dict[str, CompilerFigure]
CompilerTables = dict[str, dict[str, FiguresByVersion]]  # By table, and then by case.


def newest_first(folder: Path) -> list[Path]:
    """Returns the files of results in a folder, ordered by the JAX version in their names."""

    def version(file: Path) -> list[int]:
        return [int(number) for number in file.stem.rpartition("jax-")[2].split(".")]

    return sorted(sorted(folder.glob("*.json")), key=version, reverse=True)


def recorded_runs() -> Runs:
    """Returns the results that run.py has recorded."""
    runs = {}
    for file in newest_first(RESULTS):
        run = json.loads(file.read_bytes())
        results = [Result(*row) for row in run["results"]]
        runs[run["machine"]] = {(result.case, result.peer): result for result in results}
    return runs


def recorded_compiler_figures() -> tuple[list[str], CompilerTables]:
    """Returns the JAX versions that accelerators.py has recorded, and their figures."""
    versions = []
    tables: CompilerTables = {}
    for file in newest_first(COMPILER_RESULTS):
        groups = json.loads(file.read_bytes())
        version = f"JAX {groups.pop('jax')}"
        versions.append(version)
        for rows in groups.values():
            for row in rows:
                figure = CompilerFigure(*row)
                cases = tables.setdefault(figure.table, {})
                cases.setdefault(figure.case, {})[version] = figure
    return versions, tables


def all_comparisons(runs: Runs) -> dict[Comparison, Result]:
    """Returns one result for each comparison that any run has, in the fullest run's order."""
    fullest_first = sorted(runs.values(), key=len, reverse=True)
    return {comparison: result for run in fullest_first for comparison, result in run.items()}


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def times_as_fast(result: Result | None) -> str:
    """Returns the peer's time over ours. It is rounded down, so never in our favour."""
    if result is None:
        return "not measured"
    two_digits = Context(prec=2, rounding=ROUND_DOWN)
    return f"{two_digits.create_decimal(repr(result.theirs / result.ours)):f}"


def ratio_and_amounts(result: Result | None) -> str:
    """Returns our amount over the peer's, followed by both amounts."""

    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    if result is None:
        return "not measured"
    amounts = f"{number(result.ours)} / {number(result.theirs)} {result.unit}"
    if result.floor:
        amounts += f"; floor {number(result.floor)}"
    return f"**{result.shown_ratio}** ({amounts})"


def is_peer_faster(result: Result) -> bool:
    is_peer = any(name in result.peer for name in PEERS)
    return is_peer and result.unit in TIME_UNITS and result.ratio > 1


def manual_tables(runs: Runs) -> tuple[str, str]:
    """Returns the manual's table of our leads, and that of all cases where a peer is faster."""
    peer_faster = {
        comparison: result.case
        for run in runs.values()
        for comparison, result in run.items()
        if is_peer_faster(result)
    }
    faster_rows = []
    slower_rows = []
    for comparison in MANUAL_ROWS | peer_faster:
        case, peer = comparison
        cells = [times_as_fast(run.get(comparison)) for run in runs.values()]
        row = [MANUAL_ROWS.get(comparison, case), peer, *cells]
        if comparison in peer_faster:
            slower_rows.append(row)
        else:
            faster_rows.append(row)
    header = ["Times as fast", "Peer", *runs]
    return markdown_table(header, faster_rows), markdown_table(header, slower_rows)


def results_table(runs: Runs) -> str:
    rows = []
    for comparison in all_comparisons(runs):
        cells = [ratio_and_amounts(run.get(comparison)) for run in runs.values()]
        rows.append([*comparison, *cells])
    return markdown_table(["Case", "Against", *runs], rows)


def compiler_cell(figure: CompilerFigure | None) -> str:
    if figure is None:
        return "not compiled"
    text = f"{figure.ours:g}"
    if figure.missed:
        text = f"**{text}, missed**"
    if figure.flashbax is not None:
        text += f" (flashbax: {figure.flashbax})"
    return text


def compiler_tables(versions: list[str], tables: CompilerTables) -> str:
    """Returns a table for each kind of figure, with the limit of each case."""
    texts = []
    for title, cases in tables.items():
        rows = []
        for case, figures in cases.items():
            limits = [f"{each.limit:g}" for each in figures.values() if each.limit is not None]
            cells = [compiler_cell(figures.get(version)) for version in versions]
            rows.append([case, " / ".join(dict.fromkeys(limits)), *cells])
        texts.append(markdown_table([title, "Limit", *versions], rows))
    return "\n\n".join(texts)


def launches_table(versions: list[str], tables: CompilerTables) -> str:
    """Returns the manual's table of kernel launches, with the cases that flashbax also has."""
    rows = []
    for case, figures in tables.get(LAUNCHES, {}).items():
        if any(figure.flashbax is not None for figure in figures.values()):
            rows.append([case, *(compiler_cell(figures.get(version)) for version in versions)])
    return markdown_table([LAUNCHES, *versions], rows)


def split_page(page: Path, name: str) -> tuple[str, str, str]:
    """Returns a page's text before, within and after the section of that name.

    A section lies between the line `<!-- name -->` and the next `<!-- end -->`.
    """
    text = page.read_text(encoding="utf-8")
    opening = f"<!-- {name} -->\n"
    start = text.index(opening) + len(opening)
    end = text.index("<!-- end -->", start)
    return text[:start], text[start:end], text[end:]


def write_section(page: Path, name: str, text: str) -> None:
    """Replaces the section of that name in a page."""
    before, _, after = split_page(page, name)
    page.write_text(f"{before}\n{text}\n\n{after}", encoding="utf-8")


def write_timings() -> None:
    """Writes the tables of run.py's results to both pages."""
    runs = recorded_runs()
    faster, slower = manual_tables(runs)
    write_section(MANUAL_PAGE, "faster", faster)
    write_section(MANUAL_PAGE, "slower", slower)
    write_section(RESULTS_PAGE, "results", results_table(runs))


def write_compiler_figures() -> None:
    """Writes the tables of accelerators.py's figures to both pages."""
    versions, tables = recorded_compiler_figures()
    write_section(MANUAL_PAGE, "launches", launches_table(versions, tables))
    write_section(RESULTS_PAGE, "compilers", compiler_tables(versions, tables))


if __name__ == "__main__":
    write_timings()
    write_compiler_figures()
