"""The model against popularity, and the verdict on the discount, on logs whose truth is known."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxreplay_agents.recommend import Columns, Recommender, read_impressions
from jaxreplay_agents.recommend._validation import discounted_returns, validation_rows

SEEDS = range(3)
NOISE = "only adds noise"


@pytest.fixture
def read(tmp_path):
    """A log from `[users, visits]` of items and of clicks, in which users take turns."""

    def read(item, click):
        user, time = np.indices(item.shape)
        columns = {"user": user, "item": item, "time": time, "click": click.astype(int)}
        table = pa.table({name: values.ravel() for name, values in columns.items()})
        pyarrow.parquet.write_table(table, tmp_path / "log")
        return read_impressions(tmp_path / "log", Columns(**{name: name for name in columns}))

    return read


@pytest.mark.parametrize("gamma", [0, 0.5, 1])
def test_returns_are_discounted_sums_within_each_user(gamma):
    users = np.repeat(np.arange(5), [1, 8, 2, 17, 1])
    reward = np.random.default_rng(0).normal(size=len(users))
    expected = [
        sum(gamma**ahead * each for ahead, each in enumerate(reward[row:][users[row:] == user]))
        for row, user in enumerate(users)
    ]
    np.testing.assert_allclose(discounted_returns(reward, users, gamma), expected)


def test_a_longer_log_validates_on_no_row_that_a_shorter_one_trained_on(read):
    short, long = (
        validation_rows(read(*np.ones((2, *shape), int))).reshape(shape)
        for shape in [(1000, 21), (1500, 31)]
    )
    assert not (long[:1000, :21] & ~short).any()
    assert short[:, 19:].all()
    assert short[:, :19].mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("shape", "held"), [((1, 1), 0), ((1, 101), 10), ((5, 101), 50)])
def test_a_log_of_few_users_validates_on_its_latest_rows_alone(read, shape, held):
    assert validation_rows(read(*np.ones((2, *shape), int))).sum() == held


def genres(rng, users, items, liked, others):
    """Each user likes one of three genres, and each item has an appeal of its own."""
    item = rng.integers(items, size=(users, 30))
    chance = np.where(item % 3 == rng.integers(3, size=(users, 1)), liked, others)
    return item, rng.random(item.shape) < chance * rng.uniform(0.6, 1.4, items)[item]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_tastes_that_differ_beat_popularity_and_a_discount_is_called_noise(read, caplog, seed):
    log = read(*genres(np.random.default_rng(seed), 1000, 60, 0.5, 0.1))
    model = Recommender(seed=seed)
    model.train(log.earliest(0.8))
    assert model.evaluate(log).auc["difference"].low > 0.05
    assert (model.gamma, caplog.messages) == (0, [])
    Recommender(gamma=0.9, seed=seed).train(log.earliest(0.8))
    assert NOISE in caplog.text


@pytest.mark.slow
def test_a_few_more_rows_do_not_cost_a_model_what_it_has_learned(read):
    item, click = genres(np.random.default_rng(0), 1000, 60, 0.5, 0.1)
    log, model = read(item, click), Recommender(gamma=0)
    model.train(log.earliest(0.8))
    model.train(read(item[:2, :10], click[:2, :10]), epochs=1)
    assert model.evaluate(log).auc["difference"].low > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_many_items_of_few_rows_rank_no_worse_than_by_popularity(read, seed):
    log = read(*genres(np.random.default_rng(seed), 500, 600, 0.4, 0.4))
    model = Recommender(gamma=0, seed=seed)
    model.train(log.earliest(0.8))
    assert model.evaluate(log).auc["difference"].high >= 0


def tiring(rng, policy, users):
    """Ads 0 to 4 draw more clicks, and tire a user of every ad. Also gives the clicks expected."""
    appeal = np.concatenate([np.linspace(0.6, 0.5, 5), np.linspace(0.4, 0.1, 15)])
    item, click, expected = np.zeros((users, 30), int), np.zeros((users, 30)), 0
    for user in range(users):
        history, fatigue = [], 0
        for _ in range(30):
            ad = policy(history)
            chance = appeal[ad] * 0.7**fatigue
            history.append((ad, rng.random() < chance))
            fatigue, expected = 0.8 * fatigue + (ad < 5), expected + chance / users
        item[user], click[user] = zip(*history, strict=True)
    return item, click, expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("users", [500, 2000])
def test_the_default_discount_earns_more_where_ads_wear_users_out(read, caplog, seed, users):
    rng = np.random.default_rng(seed)
    item, click, logged = tiring(rng, lambda _: rng.integers(20), users)
    model = Recommender(seed=seed)
    model.train(read(item, click))
    assert caplog.messages == []
    earned = tiring(rng, lambda history: model.top(history, k=1)[0][0], 50)[2]
    assert earned > logged > tiring(rng, lambda _: 0, 50)[2]  # Ad 0 is the most popular.


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [0, 0.9])
def test_the_recommender_is_no_worse_than_popularity_on_kuairand(public_data, caplog, gamma):
    columns = Columns(user="user_id", item="video_id", time="time_ms", click="is_click")
    log = read_impressions(public_data / "impressions" / "kuairand.parquet", columns)
    model = Recommender(gamma=gamma)
    model.train(log.earliest(0.8))
    assert model.evaluate(log).auc["difference"].high >= 0
    assert (NOISE in caplog.text) == bool(gamma)
