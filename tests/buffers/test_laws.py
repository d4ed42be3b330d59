"""Every kind of buffer keeps the laws."""

import jax
import numpy as np
import pytest
from devices import as_if_on
from helpers import check_machine, slow_but
from laws import EXAMPLE, ROWS, Laws, as_items, by_age, by_x

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")


class Pure:
    """Gives the pure methods the signatures of `Stateful`, and holds them to law 1."""

    def __init__(self, buffer):
        self.buffer, self.state, self.calls = buffer, buffer.init(EXAMPLE), 0

    def __getattr__(self, method):
        def call(*args, **options):
            self.calls += 1
            key = np.array([0, self.calls], np.uint32)
            if method in ("sample", "pop", "take"):
                args = (key, *args)
            if method == "offer":
                options["key"] = key
            old = self.state
            before = [np.array(leaf) for leaf in jax.tree.leaves(old)]
            result = getattr(self.buffer, method)(old, *args, **options, **self.where(method))
            for leaf, copy in zip(jax.tree.leaves(old), before, strict=True):
                assert np.asarray(leaf).tobytes() == copy.tobytes()
            if method in ("offer", "pop", "take"):
                self.state, result = result
            elif method in ("update_priorities", "update_items", "evict", "set_version"):
                self.state = result
            return result

        return call

    def where(self, method):
        return {}


class MiddleBucket(Pure):
    """One bucket of three. Its neighbours hold the same items under the same serial numbers."""

    def __init__(self, buffer):
        super().__init__(jxr.Bucketed(buffer, 3))
        items = as_items([(x % 6, 0) for x in range(ROWS)])
        bucket = np.repeat([0, 2], ROWS // 2)
        self.state = self.buffer.add(self.state, items, bucket=bucket, priority=1.0)

    def where(self, method):
        everywhere = ("update_priorities", "update_items", "evict", "set_version", "get")
        return {} if method in everywhere else {"bucket": 1}


def stateful(buffer):
    return jxr.Stateful(buffer, EXAMPLE)


KINDS = {
    "uniform": (Pure, jxr.uniform(5)),
    "prioritized": (Pure, jxr.prioritized(11, alpha=0.5, epsilon=0)),
    "fifo": (Pure, jxr.fifo(5)),
    "shuffle": (Pure, jxr.shuffle(9)),
    "versioned": (Pure, jxr.versioned(5, 2)),
    "top_k": (Pure, jxr.top_k(9)),
    "roulette": (Pure, jxr.roulette(5)),
    "roulette-softmax": (Pure, jxr.roulette(9, temperature=0.5, unique=by_x)),
    "reservoir": (Pure, jxr.reservoir(5)),
    "one-slot": (Pure, jxr.prioritized(1, unique=True)),
    "prioritized-unique-stale": (Pure, jxr.prioritized(5, unique=by_x, max_staleness=1)),
    "stack": (Pure, jxr.Buffer(5, sampler=jxr.Newest(), overflow=jxr.Reject())),
    "heap": (Pure, jxr.Buffer(5, sampler=jxr.Highest(), overflow=jxr.DropLowest())),
    "weighted": (Pure, jxr.Buffer(9, sampler=jxr.Weighted(by_age), overflow=jxr.Reservoir())),
    "stateful": (stateful, jxr.prioritized(5, unique=True, max_staleness=2)),
    "bucketed": (MiddleBucket, jxr.roulette(5, unique=by_x, max_staleness=2)),
    "epochs": (Pure, jxr.Buffer(9, sampler=jxr.LeastUsed())),
    "epochs-twice": (stateful, jxr.shuffle(7, sampler=jxr.LeastUsed(), max_uses=2)),
    "prioritized-thrice": (Pure, jxr.prioritized(9, max_uses=3)),
    "fifo-twice": (Pure, jxr.fifo(7, max_uses=2)),
    "stack-twice": (Pure, jxr.Buffer(7, sampler=jxr.Newest(), max_uses=2, max_staleness=2)),
    "bucketed-twice": (MiddleBucket, jxr.roulette(5, max_uses=2)),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "prioritized-thrice", "top_k"))
def test_any_sequence_of_calls_keeps_the_laws(kind):
    check_machine(lambda: Laws(*KINDS[kind]))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["prioritized-unique-stale", "fifo-twice"])
def test_any_sequence_of_calls_keeps_the_laws_with_all_optimizations(kind):
    check_machine(lambda: Laws(*KINDS[kind]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["prioritized", "shuffle", "top_k", "reservoir", "one-slot", "bucketed", "epochs"]
)
def test_any_sequence_of_calls_keeps_the_laws_with_the_code_of_a_gpu(kind):
    with as_if_on("cuda"):
        check_machine(lambda: Laws(*KINDS[kind]))
