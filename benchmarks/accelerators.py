"""Checks what XLA's TPU and H100 compilers make of our steps and flashbax's. Nothing is timed.

It records the figures for this JAX, rewrites their tables, and fails if one misses its limit. Name
some groups of checks to run and replace only those. With `--check` it writes nothing, and fails if
a figure is worse than the recorded one.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pages
import steps
from compiled import Compiled, Step, placed, tpu_mesh
from jax import ShapeDtypeStruct as Spec
from pages import CompilerFigure as Figure
from steps import ADDED, VECTOR_STEP, VECTORS, ours, theirs

import jaxreplay as jxr
from jaxreplay._backend import cpu
from jaxreplay._buffers import buffer_core

TPU = "tpu-v5e"
GPU = "h100"
CAPACITY = 2**20
ITEMS = {
    "100,000 of uint8[84, 84, 4]": (100_000, Spec((84, 84, 4), jnp.uint8)),
    "40,000 of uint8[224, 224, 3]": (40_000, Spec((224, 224, 3), jnp.uint8)),
    "2^20 of float32[376]": (CAPACITY, Spec((376,), jnp.float32)),
    "2^20 of float32[111]": (CAPACITY, Spec((111,), jnp.float32)),
    "2^20 of int32[200]": (CAPACITY, Spec((200,), jnp.int32)),
    "2^20 of bfloat16[300]": (CAPACITY, Spec((300,), jnp.bfloat16)),
    "2^20 of uint8[9]": (CAPACITY, Spec((9,), jnp.uint8)),
    "2^20 of vectors": (CAPACITY, VECTORS),
}


def memory() -> Iterator[Figure]:
    def need(step: Step) -> tuple[float, list[Compiled]]:
        both = [Compiled(each, TPU) for each in (step, step.scanned())]
        return round(max(each.held + each.temporary for each in both) / step.nbytes, 3), both

    def peer(step: Step) -> float | str:
        try:
            return need(step)[0]
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return "does not fit"

    atari = theirs(10**6, steps.ATARI_STEP, tree="tpu", window=7)
    cases = {"The Atari buffer": (ours(steps.ATARI, steps.ATARI_STEP), atari, 10**6)}
    for name, (size, item) in ITEMS.items():
        cases[name] = ours(jxr.prioritized(size), item), theirs(size, item, tree="tpu"), size
    small = ours(jxr.prioritized(2**16), VECTORS), theirs(2**16, VECTORS, tree="tpu")
    cases["16 buffers of 2^16 vectors"] = *(step.mapped(16) for step in small), CAPACITY

    table = "TPU v5e: held and temporary bytes, over the state's own"
    copies = 0
    for name, (step, other, slots) in cases.items():
        ratio, programs = need(step)
        copies += sum(program.copies(slots) for program in programs)
        yield Figure(table, name, ratio, 1.2, peer(other))
    yield Figure(
        "TPU v5e: copies", "Of any array with an element a slot, in all of those", copies, 0
    )


def growth() -> Iterator[Figure]:
    def trajectories(size: int) -> Any:
        return jxr.TrajectoryBuffer(
            size, num_envs=ADDED, view=jxr.NStep(3), sampler=jxr.Prioritized()
        )

    cases: dict[str, Callable[[int], Step]] = {
        "Vectors": lambda size: ours(jxr.prioritized(size), VECTORS),
        "uint8[9]": lambda size: ours(jxr.prioritized(size), Spec((9,), jnp.uint8)),
        "Vectors in `top_k`": lambda size: ours(jxr.top_k(size), VECTORS),
        "Vectors in a `roulette` with a temperature": lambda size: ours(
            jxr.roulette(size, 1.0), VECTORS
        ),
        "16 buffers of vectors": lambda size: ours(jxr.prioritized(size // 16), VECTORS).mapped(16),
        "16 trajectory buffers": lambda size: ours(trajectories(size // 16), VECTOR_STEP).mapped(
            16
        ),
    }
    # The compiler moves some of a batch's temporaries into and out of fast memory as sizes change.
    # A copy of the narrowest array would be 4 bytes a slot.
    table = "TPU v5e: more temporary bytes for each further slot, from 2^21 to 2^25 slots"
    for name, make in cases.items():
        small, large = (Compiled(make(size).scanned(), TPU).temporary for size in (2**21, 2**25))
        yield Figure(table, name, round((large - small) / (2**25 - 2**21), 2), 0.5)


def launches() -> Iterator[Figure]:
    def count(step: Step) -> int:
        return Compiled(step.looped(), GPU).launches

    table = pages.LAUNCHES
    step = ours(jxr.uniform(CAPACITY), VECTORS, update=False)
    yield Figure(table, "Uniform", count(step), 11, count(theirs(CAPACITY, VECTORS, tree=None)))
    step, other = ours(jxr.prioritized(CAPACITY), VECTORS), theirs(CAPACITY, VECTORS, tree="gpu")
    yield Figure(table, "Prioritized", count(step), 30, count(other))
    for name, n, tree, limit in (
        ("Trajectories, uniform", 1, None, 20),
        ("Trajectories, prioritized", 1, "gpu", 38),
        ("Trajectories, prioritized, 3 steps", 3, "gpu", 38),
    ):
        sampler = jxr.Prioritized() if tree else jxr.Uniform()
        buffer = jxr.TrajectoryBuffer(CAPACITY, num_envs=ADDED, view=jxr.NStep(n), sampler=sampler)
        other = theirs(CAPACITY, VECTOR_STEP, tree=tree, window=n + 1)
        yield Figure(
            table, name, count(ours(buffer, VECTOR_STEP, update=bool(tree))), limit, count(other)
        )
    for name, buffer in {
        "`DropLowest`": jxr.roulette(CAPACITY),
        "`unique`": jxr.uniform(CAPACITY, unique=True),
        "Both, as `top_k`": jxr.top_k(CAPACITY),
    }.items():
        few, many = (count(ours(buffer, VECTORS, update=False, added=n)) for n in (32, 512))
        yield Figure(table, f"{name}, adding 32 rows", few, None)
        yield Figure(table, f"{name}, adding 512 rows", many, 2 * few)


def rounds() -> Iterator[Figure]:
    """Runs the accelerators' code here, and counts the passes over a batch of 512 rows."""
    passes, rng, turn = [], np.random.default_rng(0), np.arange(512)
    non_duplicates = buffer_core.non_duplicates

    def counting(*args: Any) -> Any:
        def place(wanted: jax.Array) -> Any:
            jax.debug.callback(lambda _: passes.append(None), wanted)
            return args[-1](wanted)

        return non_duplicates(*args[:-1], place)

    def most(capacity: int, batches: list[tuple[np.ndarray, np.ndarray]]) -> int:
        buffer, counts = jxr.top_k(capacity), []
        state = buffer.init(0)
        for items, scores in batches:
            passes.clear()
            state = buffer.add(state, items, priority=np.float32(scores))
            jax.block_until_ready(state)
            jax.effects_barrier()
            counts.append(len(passes))
        return max(counts)

    def random(keys: int, *, fixed: bool) -> list[Any]:
        score, items = rng.random(keys), rng.integers(0, keys, (50, 512))
        return [(each, score[each] if fixed else rng.random(512)) for each in items]

    cases = {
        "Random among 10^6 items, each with its own score; capacity 1,000": (
            1000,
            random(10**6, fixed=True),
        ),
        "Random among 2,000 items, each with its own score": (1000, random(2000, fixed=True)),
        "Random among 2,000 items, with new scores each time": (1000, random(2000, fixed=False)),
        "Worst found: 3 items in turn with rising scores; capacity 2": (2, [(turn % 3, turn)]),
    }
    with (
        mock.patch.object(cpu, "on_cpu", lambda _, plain: plain()),
        mock.patch.object(buffer_core, "non_duplicates", counting),
    ):
        jax.clear_caches()
        counts = {name: most(*case) for name, case in cases.items()}
    jax.clear_caches()
    for name, count in counts.items():
        yield Figure("`top_k`: the most passes over a batch of 512 rows", name, count, 513)


def sharded() -> Iterator[Figure]:
    mesh = tpu_mesh()
    table = "16 TPU v5e chips, with a prioritized `Sharded`"
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    atari = jxr.TrajectoryBuffer(
        62_500, num_envs=2, view=steps.ATARI.view, sampler=jxr.Prioritized()
    )
    for name, inner, example, how in (
        ("vectors", jxr.prioritized(CAPACITY), VECTORS, {}),
        ("vectors, with `local=True`", jxr.prioritized(CAPACITY), VECTORS, {"local": True}),
        ("Atari", atari, steps.ATARI_STEP, {}),
    ):
        fn, state, (keys, items) = ours(jxr.Sharded(inner, mesh, "data"), example, **how).scanned()
        inputs = placed(keys, whole), placed(items, jax.NamedSharding(mesh, jax.P(None, "data")))
        program = Compiled(Step(fn, placed(state, split), inputs), None)
        yield Figure(table, f"Collectives in a step: {name}", program.collectives, 5)
        yield Figure(
            table, f"Copies of a shard's arrays: {name}", program.copies(16 * inner.capacity), 0
        )


def training(target: str) -> Iterator[Figure]:
    for name, step in steps.trainers().items():
        report = jxr.testing.compile_report(*step, target=target)
        table = f"Whole training steps on {target}: copies of the store or the tree"
        yield Figure(table, name, len(report.copies), 0)


GROUPS = {
    "memory": memory,
    "growth": growth,
    "sharded": sharded,
    "tpu-training": lambda: training(TPU),
    "launches": launches,
    "rounds": rounds,
    "gpu-training": lambda: training(GPU),
}


def recorded_amount(figure: Figure, recorded_rows: list[list[Any]]) -> float:
    """Returns the amount that was recorded for the figure's case."""
    amounts = {(each.table, each.case): each.ours for each in map(Figure._make, recorded_rows)}
    return amounts[figure.table, figure.case]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()

    major, minor = jax.__version_info__[:2]
    file = pages.COMPILER_RESULTS / f"jax-{major}.{minor}.json"
    recorded = {}
    if options.check or file.exists():
        recorded = json.loads(file.read_bytes())

    run = recorded | {"jax": jax.__version__}
    missed = False
    for group in options.groups or GROUPS:
        run[group] = []
        for figure in GROUPS[group]():
            if options.check:
                figure = figure._replace(limit=recorded_amount(figure, recorded[group]))
            print(*figure[1:], "MISSED" if figure.missed else "", sep=" | ", flush=True)
            run[group].append(figure)
            missed |= figure.missed

    if not options.check:
        one_figure_a_line = json.dumps(run).replace("], [", "],\n[")
        file.write_text(one_figure_a_line + "\n")
        pages.write_compiler_figures()
    sys.exit(missed)


if __name__ == "__main__":
    main()
