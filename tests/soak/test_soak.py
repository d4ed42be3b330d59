"""At a small scale, the soak passes, and each of its checks finds a planted fault."""

import dataclasses
import os
import shutil

import jax
import numpy as np
import pytest
from helpers import SIGNIFICANCE, slow_but

import jaxreplay as jxr
from jaxreplay._host.delivery import Delivery
from soak import draws, interrupts, kills, service, service_processes, subjects, table, writers

pytestmark = pytest.mark.usefixtures("quick_compile")

N = table.BLOCK + 10


def in_last_row(field, spoil):
    def plant(batch, subject):
        spoiled = jax.tree.map(lambda x: np.r_[x[:-1], spoil(x[-1:])], getattr(batch, field))
        return dataclasses.replace(batch, **{field: spoiled})

    return plant


def evicted_only_in_the_model(batch, subject):
    (model,) = subject.models
    model.remove([e for e in model.entries if e.item[0] == batch.data["name"][0]], "evicted")
    return batch


def favouring_high_priorities(batch, subject):
    """Every row is a true one, but one in twenty is the better of two."""
    rows = np.arange(N)
    rows[:-1:20] += batch.priority[1::20] > batch.priority[:-1:20]
    return jax.tree.map(lambda field: field[rows], batch)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (in_last_row("valid", np.logical_not), "invalid"),
        (in_last_row("data", lambda x: x + 1000), "data"),
        (in_last_row("ids", lambda x: x + 1), "ids"),
        (in_last_row("priority", lambda x: x + 1), "priority"),
        (in_last_row("version", lambda x: x + 1), "version"),
        (in_last_row("probability", lambda x: x * 1.0001), "probability"),
        (in_last_row("probability", lambda x: x * np.nan), "probability"),
        (evicted_only_in_the_model, "not the model's"),
    ],
)
def test_one_wrong_row_is_found(plant, message):
    subject = subjects.Items(jxr.prioritized(100), np.random.default_rng(0))
    batch = jax.device_get(subject.sample(N))
    subject.table().check(batch)
    batch = plant(batch, subject)
    with pytest.raises(AssertionError, match=message):
        subject.table().check(batch)


def test_true_rows_at_the_wrong_frequencies_are_found():
    subject = subjects.Items(jxr.prioritized(100), np.random.default_rng(0))
    assert draws.soak(subject, 3, 16, N, SIGNIFICANCE)[0] == 3 * 16 * N
    sample = subject.sample
    subject.sample = lambda n: favouring_high_priorities(jax.device_get(sample(n)), subject)
    with pytest.raises(AssertionError, match="frequencies"):
        draws.soak(subject, 3, 16, N, SIGNIFICANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("writer", "lose"),
    [
        (writers.Save(), shutil.rmtree),
        (writers.Append(), lambda path: os.truncate(path, path.stat().st_size - 1)),
    ],
    ids=["save", "append"],
)
def test_a_lost_write_and_a_wrong_item_are_found(writer, lose, tmp_path):
    job = kills.Job(writer, tmp_path / "replay")
    times = job.kill(None)
    assert job.check(times) == ["between"]

    job.kept, job.adds[-1][-1] = [], 1000
    with pytest.raises(AssertionError, match="items differ"):
        job.check(times)

    job.kept = []
    lose(job.path)
    with pytest.raises(AssertionError, match="acknowledged write was lost"):
        job.check(times)


@pytest.mark.parametrize("subject", slow_but(list(interrupts.SUBJECTS), "A queue"))
def test_under_random_interrupts_each_row_is_delivered_stored_or_counted_once(subject, tmp_path):
    outcomes = interrupts.soak(subject, 500, 0, tmp_path)
    assert min(outcomes[name] for name in ("add", "pop", "take", "batches", "rows")) > 0


@pytest.mark.slow
def test_a_draw_that_counts_without_being_delivered_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(Delivery, "cancel", lambda _: False)
    with pytest.raises(AssertionError, match="removed, but not delivered"):
        interrupts.soak("A queue", 300, 0, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [False, True])
def test_rows_come_once_and_in_order_though_the_server_is_killed_and_cut_off(has_tls, tmp_path):
    rows, _, _ = service.soak(2, 20, np.random.default_rng(0), tmp_path / "soak", has_tls=has_tls)
    assert rows > 1000


@pytest.mark.parametrize("numbers", [[0, 1, 3], [0, 1, 1], [0, 2, 1]], ids=str)
def test_a_missing_a_repeated_and_a_late_row_are_found(numbers, tmp_path):
    replay = service_processes.new_buffer()
    replay.add(service_processes.rows_of(2, numbers))
    replay.save(tmp_path / "replay")
    with pytest.raises(AssertionError, match="a row of actor 2"):
        service.Checker(tmp_path / "replay").check()


def test_memory_that_keeps_growing_is_found():
    with pytest.raises(AssertionError, match="grew from"):
        service.check_level("server", np.linspace(100, 130, 40))
