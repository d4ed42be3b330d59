"""Measures the figures of docs/recommender.md and benchmarks/README.md.

python benchmarks/recommender.py kuairand kuairand.parquet
python benchmarks/recommender.py movielens u.data
python benchmarks/recommender.py tastes
python benchmarks/recommender.py bandit obd_bts_men.csv
python benchmarks/recommender.py fatigue
python benchmarks/recommender.py load parquet|csv [text]
"""

import concurrent.futures
import itertools
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from race import machine

import jaxreplay as jxr
from jaxreplay_agents.recommend import (
    Columns,
    Impressions,
    Recommender,
    off_policy,
    read_impressions,
)

SEEDS = range(3)
COLUMNS = Columns(user="user", item="item", time="time", click="click")


def rank(log: Impressions, seeds: Iterable[int] = SEEDS) -> None:
    print(log)
    for gamma, seed in itertools.product((None, 0.9), seeds):
        model = Recommender(gamma=gamma, seed=seed)
        model.train(log.earliest(0.8))
        print(f"Gamma {gamma}, taken as {model.gamma}, seed {seed}.")
        print(model.evaluate(log))


def as_log(table: pa.Table) -> Impressions:
    with tempfile.TemporaryDirectory() as folder:
        pyarrow.parquet.write_table(table, Path(folder, "log"))
        return read_impressions(Path(folder, "log"), COLUMNS)


def kuairand(path: str) -> None:
    columns = Columns(user="user_id", item="video_id", time="time_ms", click="is_click")
    rank(read_impressions(path, columns))


def movielens(path: str) -> None:
    rank(read_impressions(path, Columns(user="1", item="2", reward="3", time="4", header=False)))


def tastes(users: int = 2000, visits: int = 40, items: int = 200) -> None:
    """Ranks simulated logs in which items are shown at random.

    A click's log odds are the sum of the user's, the item's and the match of their traits.
    """
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        user = np.repeat(np.arange(users), visits)
        item = rng.integers(items, size=users * visits)
        match = (rng.normal(size=(users, 4))[user] * rng.normal(size=(items, 4))[item]).sum(axis=1)
        logit = rng.normal(-1, 0.5, users)[user] + rng.normal(0, 0.5, items)[item] + 0.75 * match
        click = (rng.logistic(size=len(user)) < logit).astype(int)
        columns = {"user": user, "item": item, "time": rng.permutation(len(user)), "click": click}
        rank(as_log(pa.table(columns)), [seed])


def bandit(path: str) -> None:
    columns = Columns(
        item="item_id", time="timestamp", click="click", propensity="propensity_score"
    )
    log = read_impressions(path, columns)
    print(log)
    for name, each in zip(("IPS", "SNIPS"), off_policy(log, 1 / len(log.item.names)), strict=True):
        print(f"{name} of the uniform policy: {each.value:.7f} ({each.low:.5f} to {each.high:.5f})")


# Ads 0 to 4 are loud: they draw more clicks now, and tire the user of every ad.
APPEAL = np.concatenate([np.linspace(0.6, 0.5, 5), np.linspace(0.4, 0.1, 15)])
WEAR = np.where(np.arange(20) < 5, 1.0, 0.0)
VISITS = 30
History = list[tuple[int, float]]


def simulate(
    policy: Callable[[History], int], users: int, seed: int
) -> tuple[pa.Table, np.ndarray]:
    """Returns a log, and each user's expected clicks. No policy sees the fatigue itself."""
    rng = np.random.default_rng(seed)
    rows = []
    returns = np.zeros(users)
    for user in range(users):
        history: History = []
        fatigue = 0.0
        for visit in range(VISITS):
            ad = policy(history)
            chance = APPEAL[ad] * 0.7**fatigue
            click = float(rng.random() < chance)
            history.append((ad, click))
            rows.append({"user": user, "item": ad, "time": visit, "click": click})
            returns[user] += chance
            fatigue = 0.8 * fatigue + WEAR[ad]
    return pa.Table.from_pylist(rows), returns


def fatigue() -> None:
    def show(name: str, returns: np.ndarray) -> None:
        print(f"{name:20} {returns.mean():.2f} +- {1.96 * returns.std() / len(returns) ** 0.5:.2f}")

    print(f"Expected clicks in {VISITS} visits")
    show("best quiet ad", simulate(lambda _: 5, 1, 0)[1])
    for seed in SEEDS:
        rng = np.random.default_rng(100 + seed)
        table, returns = simulate(lambda _, rng=rng: rng.integers(len(APPEAL)), 2000, seed)
        show(f"seed {seed}, logging", returns)
        log = as_log(table)
        for gamma in (0, None):
            model = Recommender(gamma=gamma, seed=seed)
            model.train(log)
            played = simulate(lambda seen, model=model: model.top(seen, k=1)[0][0], 200, 200 + seed)
            show(f"seed {seed}, gamma {model.gamma}", played[1])


READERS = {"parquet": pyarrow.parquet.read_table, "csv": pyarrow.csv.read_csv}
WRITERS = {"parquet": pyarrow.parquet.write_table, "csv": pyarrow.csv.write_csv}


def load(kind: str, ids: str = "integer") -> None:
    spawn = multiprocessing.get_context("spawn")
    for rows in (100_000, 1_000_000):
        rng = np.random.default_rng(0)
        users = rng.integers(2**62, size=rows // 20)
        items = rng.integers(2**62, size=5000)
        if ids == "text":
            users, items = (np.array([f"id-{n:x}" for n in each]) for each in (users, items))
        columns = {
            "user": rng.choice(users, rows),
            "item": rng.choice(items, rows),
            "time": 1_700_000_000_000 + rng.integers(10**9, size=rows),
            "click": (rng.random(rows) < 0.1).astype(int),
        }
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "log")
            WRITERS[kind](pa.table(columns), path)
            # In a fresh process, the first call compiles and the peak memory is its own.
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                print(f"{rows:9,} rows: {pool.submit(time_load, kind, path).result()}")


def time_load(kind: str, path: Path) -> str:
    def arrow() -> None:
        READERS[kind](path).sort_by([("user", "ascending"), ("time", "ascending")])

    def ours() -> None:
        log = read_impressions(path, COLUMNS)
        jax.block_until_ready(log.episodes().fill(jxr.uniform(len(log))))

    def seconds(job: Callable[[], None]) -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1000

    # Both libraries start up before anything is measured.
    pa.array([0])
    jax.numpy.zeros(1)
    before = megabytes("VmRSS:")
    first = seconds(ours)
    peak = megabytes("VmHWM:") - before
    rounds = [(seconds(arrow), seconds(ours)) for _ in range(3)]
    theirs, again = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"PyArrow {theirs:.3f} s; first call {first:.2f} s ({first / theirs:.1f} times), "
        f"later {again:.3f} s ({again / theirs:.1f} times); peak memory {peak:.0f} MB more"
    )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (kuairand, movielens, tastes, bandit, fatigue, load)}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    print(f"{machine()}, PyArrow {pa.__version__}")
    jobs[sys.argv[1]](*sys.argv[2:])
