"""`RateLimit`, timeouts, and adds that wait for room."""

import collections
import itertools
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import bits, counts, still_waiting

import jaxreplay as jxr
from jaxreplay._host.deferred import DeferredState
from jaxreplay._host.delivery import Delivery

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture
def limited():
    """Makes a `Stateful` that is closed at the end, so that no thread is left waiting."""
    made = []

    def make(buffer, *limit):
        made.append(jxr.Stateful(buffer, 0, limit=jxr.RateLimit(*limit) if limit else None))
        return made[-1]

    with ThreadPoolExecutor(8) as make.threads:
        yield make
        for replay in made:
            replay.close()


def passes(call, *args, **options):
    try:
        call(*args, timeout=0, **options)
    except TimeoutError:
        return False
    return True


@pytest.mark.parametrize(("ratio", "slack"), [(3, None), (0.5, None), (2, 9)])
def test_a_call_waits_exactly_when_the_formula_says(limited, ratio, slack):
    replay, rng = limited(jxr.uniform(50), ratio, 5, slack), random.Random(0)
    added = drawn = largest_add = largest_draw = 0
    outcomes = collections.Counter()
    for _ in range(300):
        adds, n = rng.random() < 0.5, rng.choice([1, 4])
        largest_add, largest_draw = max(largest_add, n * adds), max(largest_draw, n * (not adds))
        room, debt = slack or (ratio * largest_add + largest_draw) / 2, ratio * (added - 5) - drawn
        if adds:
            passed = passes(replay.add, np.arange(4), mask=np.arange(4) < n)
            assert passed == (added < 5 or debt + ratio * n <= room)
        else:
            passed = passes(replay.sample, n)
            assert passed == (added >= 5 and debt - n >= -room)
        added, drawn = added + n * passed * adds, drawn + n * passed * (not adds)
        outcomes[adds, passed] += 1
    assert (len(outcomes), replay.stats().added) == (4, added)


def test_at_the_least_slack_one_side_can_always_go_on_despite_rounding(limited):
    replay = limited(jxr.uniform(8), 0.1, 1, 0.55)
    assert all(passes(replay.add, 0) or passes(replay.sample, 1) for _ in range(200))


def test_actors_and_a_learner_keep_the_ratio_with_random_batch_sizes(limited):
    replay, slack = limited(jxr.uniform(64), 2.5, 20, 24), 24

    def act(seed):
        rng = random.Random(seed)
        while not replay.closed:
            replay.add(np.arange(8), mask=np.arange(8) < rng.randint(1, 8), timeout=60)

    actors, rng, drawn = (
        [limited.threads.submit(act, seed) for seed in range(4)],
        random.Random(9),
        0,
    )
    for _ in range(1500):
        drawn += len(replay.sample(rng.choice([1, 5, 16]), timeout=60).data)
        assert abs(2.5 * (replay.stats().added - 20) - drawn) <= slack
    replay.close()
    assert all(isinstance(actor.exception(30), RuntimeError | None) for actor in actors)


def in_debt_with_no_weight(limited):
    """Returns a buffer whose limit holds adds back, while nothing in it can be drawn."""
    replay = limited(jxr.prioritized(8, 1, 0), 4, 1, 4)
    replay.add(0, priority=0), replay.add(1, priority=0)
    assert not passes(replay.add, 2)
    return replay


def test_a_draw_that_lacks_items_lets_an_add_through(limited):
    replay = in_debt_with_no_weight(limited)
    waiting = limited.threads.submit(replay.sample, 2)
    replay.add(7, timeout=60)
    assert waiting.result(60).data.tolist() == [7, 7]
    assert not passes(replay.add, 2)


def test_a_pop_that_came_up_short_lets_one_add_through(limited):
    replay = in_debt_with_no_weight(limited)
    assert not replay.pop(1).valid.any()
    assert (passes(replay.add, 2), passes(replay.add, 3)) == (True, False)


def test_loops_that_poll_go_on_when_no_item_has_weight(limited):
    replay = in_debt_with_no_weight(limited)
    assert not passes(replay.sample, 1)
    assert [passes(replay.add, 2), passes(replay.add, 3)] == [True, False]


def test_loops_that_poll_go_on_when_room_has_run_out(limited):
    replay = limited(jxr.shuffle(2, max_uses=9), 1, 1, 1)
    assert all(
        passes(replay.add, 0) or passes(replay.take, 1) or passes(replay.take, 1) for _ in range(30)
    )
    assert replay.stats().popped > 0


def adds_that_pass(replay):
    return next(count for count in range(100) if not passes(replay.add, 9, version=5))


@pytest.mark.parametrize(
    "evict",
    [
        lambda replay: replay.evict(lambda item: item < 4),
        lambda replay: replay.set_version(6),
        lambda replay: setattr(replay, "buffer", jxr.uniform(50, max_staleness=0)),
    ],
    ids=["evict", "staleness", "annealing"],
)
def test_after_an_eviction_the_debt_is_at_most_that_of_the_items_left(limited, evict):
    replay = limited(jxr.uniform(50, max_staleness=1), 2, 1, 8)
    replay.add(np.arange(5), version=[4, 4, 4, 4, 5])  # The debt is 2 * (5 - 1), all the slack.
    replay.set_version(5)
    assert adds_that_pass(replay) == 0
    evict(replay)
    assert (len(replay), adds_that_pass(replay)) == (1, (8 - 2 * 1) // 2)


def test_an_eviction_of_nothing_forgives_no_debt(limited):
    replay = limited(jxr.uniform(2), 2, 1, 8)
    assert adds_that_pass(replay) == 5
    replay.evict(lambda item: item < 0)
    assert adds_that_pass(replay) == 0


def test_rows_that_are_refused_run_up_no_debt(limited):
    replay = limited(jxr.uniform(50, unique=True), 2, 1, 8)
    assert all(passes(replay.add, 7) for _ in range(20))


@pytest.mark.parametrize("where", [{}, {"bucket": 1}])
def test_an_add_that_lacks_room_and_a_pop_that_lacks_items_do_not_both_wait(limited, where):
    inner = jxr.fifo(8, overflow=jxr.Reject())
    replay = limited(jxr.Bucketed(inner, 2) if where else inner)
    replay.add(np.arange(5), **where)
    adding = limited.threads.submit(replay.add, np.arange(4), timeout=60, **where)
    with pytest.raises(ValueError, match="waits for 6 items while an add waits for room"):
        replay.pop(6, partial=False, timeout=60, **where)
    if where:
        assert not replay.pop(6, partial=False, timeout=0.05, bucket=0).valid.any()
    assert replay.pop(6, timeout=None, **where).trim().data.tolist() == [0, 1, 2, 3, 4]
    adding.result(60)


def test_a_draw_that_a_waiting_add_has_cancelled_is_not_cancelled_for_ever(limited, monkeypatch):
    fetch, claim = DeferredState.fetch, Delivery.claim
    attempts = itertools.count()

    def fetch_a_batch_that_is_slow_to_free(*args):
        batch = fetch(*args)
        weakref.finalize(batch, time.sleep, 0.02)
        return batch

    def lose_the_first_claim(delivery):
        attempt = next(attempts)
        assert attempt < 50
        if attempt == 0:
            delivery.cancel()
        return claim(delivery)

    replay = limited(jxr.fifo(8, overflow=jxr.Reject()))
    replay.add(np.arange(5))
    adding = limited.threads.submit(replay.add, np.arange(4), timeout=60)
    monkeypatch.setattr(DeferredState, "fetch", fetch_a_batch_that_is_slow_to_free)
    monkeypatch.setattr(Delivery, "claim", lose_the_first_claim)
    assert replay.pop(6, timeout=60).trim().data.tolist() == [0, 1, 2, 3, 4]
    adding.result(60)


def test_an_add_that_lacks_room_lets_a_draw_through(limited):
    replay = limited(jxr.shuffle(2, max_uses=9), 1, 1, 1)
    replay.add(0), replay.add(1)
    waiting = limited.threads.submit(replay.add, 2)
    while len(replay) == 2 and replay.stats().added == 2:
        replay.take(1, timeout=60)
    waiting.result(60)
    assert counts(replay.stats()) == {"added": 3, "popped": 1}


@pytest.mark.parametrize("where", [{}, {"bucket": 1}])
def test_a_pop_that_the_limit_holds_gives_an_invalid_batch_until_close(limited, where):
    replay = limited(jxr.Bucketed(jxr.fifo(8), 2) if where else jxr.fifo(8), 1, 6)
    replay.add([1, 2], **where)
    assert not replay.pop(2, **where).valid.any()
    assert not where or replay.pop_ready(2)[0] == -1
    waiting = limited.threads.submit(replay.sample, 1, **where)
    assert still_waiting(waiting)
    replay.close()
    assert waiting.result(60).valid.all()
    assert replay.pop(2, **where).data.tolist() == [1, 2]


@pytest.mark.parametrize("where", [{}, {"bucket": 1}])
def test_under_reject_an_add_with_a_timeout_waits_until_all_its_rows_fit(limited, where):
    inner = jxr.fifo(3, overflow=jxr.Reject())
    replay = limited(jxr.Bucketed(inner, 2) if where else inner)
    replay.add([1, 2], timeout=0, **where)
    with pytest.raises(TimeoutError, match=r"After 0\.05 s, the add still waits for room"):
        replay.offer([3, 4], timeout=0.05, **where)
    with pytest.raises(ValueError, match="room for 4 items cannot end"):
        replay.add([1, 2, 3, 4], timeout=9, **where)
    waiting = limited.threads.submit(replay.offer, [3, 4], timeout=60, **where)
    assert still_waiting(waiting)
    replay.pop(1, **where)
    assert waiting.result(60).accepted.all()
    assert not replay.offer([5, 6], **where).accepted.any()
    waiting = limited.threads.submit(replay.add, [7, 8], timeout=60, **where)
    replay.close()
    assert isinstance(waiting.exception(60), RuntimeError)


def test_a_timeout_changes_nothing_not_even_the_next_draw(limited):
    def draw(failures):
        replay = limited(jxr.uniform(50, max_uses=2))
        assert not any(passes(replay.sample, 8) for _ in range(failures))
        replay.add(np.arange(7))
        assert not any(passes(replay.take, 8, partial=False) for _ in range(failures))
        return bits((replay.take(8), replay.state))

    assert draw(0) == draw(2)


def test_a_waiting_draw_uses_the_hyperparameters_of_the_moment(limited):
    replay = limited(jxr.roulette(4, temperature=1.0))
    waiting = limited.threads.submit(replay.sample, 8, timeout=60)
    assert still_waiting(waiting)
    replay.buffer = jxr.roulette(4, temperature=0.01)
    replay.add([1, 2], priority=[0, 1])
    assert waiting.result(60).data.tolist() == [2] * 8


def test_assigning_a_state_leaves_the_debt_as_it_was(limited):
    replay = limited(jxr.uniform(100), 2, 10, 4)
    replay.state = replay.buffer.add(replay.state, np.arange(100))
    assert [passes(replay.sample, 2) for _ in range(3)] == [True, True, False]


def test_a_call_too_large_for_the_slack_raises_and_is_forgotten(limited):
    replay = limited(jxr.uniform(100), 2, 1, 4)
    replay.add([1, 2])
    with pytest.raises(ValueError, match=r"adds of 2 and draws of 5.*slack of at least 4\.5"):
        replay.sample(5)
    assert passes(replay.sample, 4)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ((0,), "samples_per_insert must be"),
        ((np.ones(2),), "must be one number"),
        ((1, -1), "min_size must be"),
        ((1, 1, np.nan), "slack must be"),
    ],
)
def test_a_bad_limit_is_named(limit, message):
    with pytest.raises(ValueError, match=message):
        jxr.RateLimit(*limit)
