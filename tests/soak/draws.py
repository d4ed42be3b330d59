"""Rounds of changes and draws on many buffers, with every row and the frequencies checked."""

import collections
import math
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from helpers import chi_squared
from scipy import stats

import jaxreplay as jxr
from soak.subjects import ENVS, Buckets, Goals, Items, Records, Shards, Steps

FALSE_ALARM = 1e-3  # The most often that correct samplers fail a whole run.
WIDE = (64,)  # Of int32, the smallest field that is compressed.


class Case(NamedTuple):
    name: str
    storage: str
    share: float  # of all draws, in thousandths
    subject: partial
    batch: int = 2**17
    batches: int = 8  # in each round


def cases():
    def items(buffer, kind=Items, **options):
        return partial(kind, buffer, **options)

    def steps(view, sampler, kind=Steps, capacity=200, **options):
        buffer = jxr.TrajectoryBuffer(capacity, num_envs=ENVS, view=view, sampler=sampler)
        return partial(kind, buffer, **options)

    def records(**options):
        return partial(Records, jxr.SequenceBuffer(500, length=3, num_envs=ENVS, **options))

    uniform, weighted = jxr.Uniform(), jxr.Prioritized()
    frames, across = jxr.NStep(3, 0.5, history=2), jxr.Sequences(2, across_episodes=True)
    small = {"batch": 2**13, "batches": 8}
    return [
        Case("Sharded prioritized", "device", 15, items(jxr.prioritized(150), Shards)),
        Case("Bucketed prioritized", "device", 25, items(jxr.prioritized(100), Buckets)),
        Case("uniform", "device", 160, items(jxr.uniform(1000)), batches=16),
        Case("prioritized", "device", 120, items(jxr.prioritized(300))),
        Case("prioritized, large", "device", 40, items(jxr.prioritized(10_000)), batches=32),
        Case("versioned", "device", 60, items(jxr.versioned(300, 10))),
        Case("shuffle", "device", 60, items(jxr.shuffle(257))),
        Case("top_k", "device", 60, items(jxr.top_k(200))),
        Case("roulette, softmax", "device", 40, items(jxr.roulette(200, 4.0))),
        Case("reservoir", "device", 60, items(jxr.reservoir(300))),
        Case("NStep", "device", 50, steps(jxr.NStep(3, 0.5), uniform)),
        Case("NStep, history, prioritized", "device", 30, steps(frames, weighted)),
        Case("Sequences", "device", 15, steps(jxr.Sequences(3, period=2, burn_in=1), weighted)),
        Case("Sequences, across episodes", "device", 15, steps(across, uniform)),
        Case("Hindsight", "device", 20, steps(Goals.view("future"), uniform, Goals, 128)),
        Case("SequenceBuffer", "device", 50, records(period=2)),
        Case("SequenceBuffer, prioritized", "device", 30, records(sampler=weighted)),
        Case("uniform", "host", 50, items(jxr.uniform(500))),
        Case("prioritized", "host", 25, items(jxr.prioritized(300))),
        Case("NStep, history", "host", 15, steps(frames, uniform)),
        Case("fifo", "disk", 40, items(jxr.fifo(500))),
        Case("SequenceBuffer, prioritized", "disk", 17, records(sampler=weighted)),
        Case("prioritized", "compressed", 2, items(jxr.prioritized(200), shape=WIDE), **small),
        Case("NStep, history", "compressed", 1, steps(frames, uniform, shape=WIDE), **small),
    ]


def soak(subject, rounds, batches, batch, level):
    """Returns how many rows it checked, and the p-values of each round and of all together."""
    drawn, fits = 0, []
    for _ in range(rounds):
        subject.change()
        table = subject.table()
        seen = sum(
            np.bincount(table.check(subject.sample(batch)), minlength=len(table.frequency))
            for _ in range(batches)
        )
        drawn += int(seen.sum())
        fits.append(chi_squared(seen, table.frequency))
    p = stats.chi2.sf(*np.transpose([*fits, np.sum(fits, axis=0)]))
    assert p.min() > level, f"the frequencies are not the model's: p = {p.min():.1e}"
    return drawn, p


def run(total, seed, folder):
    plan = [(c, math.ceil(total * c.share / 1000 / (c.batch * c.batches))) for c in cases()]
    level = FALSE_ALARM / sum(rounds + 1 for _, rounds in plan)
    shares, p_values = collections.Counter(), []
    print(f"{'Buffer':30}{'Storage':12}{'Draws':>14}{'Rounds':>8}{'Least p':>10}{'CPU s':>7}")
    for i, (case, rounds) in enumerate(plan):
        start = time.process_time()
        storage = {
            "device": None,
            "host": jxr.HostStorage(),
            "compressed": jxr.HostStorage(compress=True),
            "disk": jxr.DiskStorage(folder / f"storage-{i}"),
        }[case.storage]
        print(f"{case.name:30}{case.storage:12}", end="", flush=True)
        subject = case.subject(np.random.default_rng([seed, i]), storage)
        drawn, p = soak(subject, rounds, case.batches, case.batch, level)
        print(f"{drawn:14,}{rounds:8}{p.min():10.1e}{time.process_time() - start:7.0f}")
        shares[case.storage] += drawn
        p_values.extend(p)
    print(f"\n{shares.total():,} draws agree with the models.")
    for storage, drawn in shares.items():
        print(f"  {storage}: {drawn:,} ({drawn / shares.total():.1%})")
    print(
        f"{len(p_values):,} chi-square tests pass: least p {min(p_values):.1e}, level {level:.1e}."
    )
    print(f"{np.mean(np.less(p_values, 0.05)):.1%} of their p-values are below 0.05.\n")
