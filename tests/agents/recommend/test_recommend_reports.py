"""The estimates, on cases worked by hand, and the shared tables."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.stats

from jaxreplay_agents.recommend import (
    Columns,
    Recommender,
    _estimates,
    off_policy,
    read_impressions,
)

COLUMNS = Columns(user="user", item="item", time="time", reward="paid", propensity="odds")


@pytest.fixture
def read(tmp_path):
    def read(rows):
        lines = ["user,item,time,paid,odds", *(",".join(map(str, row)) for row in rows)]
        (tmp_path / "log.csv").write_text("\n".join(lines))
        return read_impressions(tmp_path / "log.csv", COLUMNS)

    return read


@pytest.fixture
def tables(public_data):
    return public_data / "impressions"


def test_ips_and_its_self_normalized_form_match_a_case_worked_by_hand(read):
    log = read(
        [(0, "a", 0, 1, 0.25), (1, "b", 0, 0, 0.5), (2, "b", 0, 3, 0.5), (3, "a", 0, 0, 0.1)]
    )
    ips, snips = off_policy(log, 0.5)  # The weights are 2, 1, 1 and 5.
    assert (ips.value, snips.value) == pytest.approx((5 / 4, 5 / 9))
    assert ips.high - ips.value == pytest.approx(1.96 * np.std([2, 0, 3, 0]) / 2, rel=1e-4)
    assert str(ips) == "1.25 (too thin)"
    assert str(off_policy(log, 0)[1]) == "too thin"
    with pytest.raises(ValueError, match=r"from 0 to 1: a scalar, or of shape \(4,\)"):
        off_policy(log, [0.5, 0.5])
    with pytest.raises(ValueError, match="line 2: 'odds' is '0', but it must be above 0"):
        read([(0, "a", 0, 1, 0)])


def test_a_users_repeated_rows_do_not_narrow_the_interval(read):
    rows = [(user, "a", 0, user % 2, 0.25 + user / 100) for user in range(40)]
    once, often = off_policy(read(rows), 0.5), off_policy(read(rows * 9), 0.5)
    np.testing.assert_allclose(once, often)
    assert not once[0].thin


def test_auc_counts_ties_as_half_and_its_interval_matches_the_spread_of_many_logs():
    rng, users, estimates = np.random.default_rng(0), np.arange(200) // 2, []
    for _ in range(300):
        responded = rng.random(200) < 0.3
        scores = np.round(rng.normal(responded))
        percentiles = (scipy.stats.rankdata(scores) - 0.5) / 200
        estimates.append(_estimates.auc(percentiles, responded, users).estimate(users))
    wins = scipy.stats.mannwhitneyu(scores[responded], scores[~responded]).statistic
    assert estimates[-1].value == pytest.approx(wins / responded.sum() / (~responded).sum())
    value, low, high, _ = np.transpose(estimates)
    assert np.mean(high - low) / 2 == pytest.approx(1.96 * value.std(), rel=0.15)


def test_auc_within_users_is_the_mean_of_each_users_own_and_its_interval_matches_the_spread():
    rng, users, estimates = np.random.default_rng(0), np.arange(500) // 5, []
    for _ in range(300):
        keen = rng.random(100)[users]
        responded = rng.random(500) < keen
        scores = np.round(rng.normal(responded) + 9 * keen)
        estimates.append(_estimates.auc_within_users(scores, responded, users).estimate(users))
    own = [
        scipy.stats.mannwhitneyu(each[hit], each[~hit]).statistic / hit.sum() / (~hit).sum()
        for each, hit in zip(scores.reshape(-1, 5), responded.reshape(-1, 5), strict=True)
        if 0 < hit.sum() < 5
    ]
    assert estimates[-1].value == pytest.approx(np.mean(own))
    value, low, high, _ = np.transpose(estimates)
    assert np.mean(high - low) / 2 == pytest.approx(1.96 * value.std(), rel=0.15)


USERS, VISITS = 400, 20


def report_on(tmp_path, clicks, **names):
    """The report on a log whose clicks are `clicks(rng, user, item)`, each [users, visits]."""
    rng = np.random.default_rng(0)
    user, time = np.indices((USERS, VISITS))
    item = rng.choice(4, user.shape, p=[0.55, 0.15, 0.15, 0.15])
    table = {"user": user, "item": item, "time": time, "kind": user % 2}
    table["click"] = clicks(rng, user, item)
    pyarrow.parquet.write_table(pa.table({k: v.ravel() for k, v in table.items()}), tmp_path / "a")
    columns = Columns(item="item", time="time", click="click", **names)
    log, model = read_impressions(tmp_path / "a", columns), Recommender(gamma=0)
    model.train(log.earliest(0.8), epochs=3)
    return model.evaluate(log)


def by_user(rng, user, item):
    return rng.random(user.shape) < np.where(user % 2, 0.85, 0.15)


def by_turns(rng, user, item):
    return (user + np.arange(VISITS)) % 2 == 0


def by_taste(rng, user, item):
    return rng.random(user.shape) < np.where((item == 0) == (user % 2 == 0), 0.8, 0.2)


WITH_USERS, WITHOUT_USERS = {"user": "user"}, {"user_features": ["kind"]}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
    ("clicks", "names"), [(by_user, WITH_USERS), (by_turns, WITH_USERS), (by_user, WITHOUT_USERS)]
)
def test_knowing_who_clicks_or_when_earns_no_credit_where_items_have_no_effect(
    tmp_path, clicks, names
):
    report = report_on(tmp_path, clicks, **names)
    assert report.auc["model"].value == pytest.approx(0.5, abs=0.06)  # Three standard errors.
    expected = "ranks items by popularity" if report.by_popularity else "too thin to tell the model"
    assert expected in report.verdict


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("names", [WITH_USERS, WITHOUT_USERS])
def test_knowing_each_users_taste_beats_popularity(tmp_path, names):
    report = report_on(tmp_path, by_taste, **names)
    assert report.auc["model"].value == pytest.approx(0.8, abs=0.06)
    assert report.verdict == "The model ranks responses better than popularity."


def test_kuairand_has_its_published_counts(tables):
    columns = Columns(user="user_id", item="video_id", time="time_ms", click="is_click")
    log = read_impressions(tables / "kuairand.parquet", columns)
    episodes = log.episodes()
    assert (episodes.transitions, len(log.item.names), len(episodes)) == (94_784, 5564, 21_184)
    assert (np.bincount(log.user.codes) == 1).sum() == 4838


def test_ottos_sessions_have_their_counts(tables):
    worths = {"clicks": 0, "carts": 1, "orders": 10}
    columns = Columns(user="session", item="aid", time="ts", reward="type", reward_values=worths)
    log = read_impressions(tables / "otto.jsonl", columns)
    lengths = np.bincount(log.user.codes)
    assert (len(lengths), lengths.min(), lengths.max(), len(log.item.names)) == (20, 2, 276, 510)
    assert np.unique(log.reward, return_counts=True)[1].tolist() == [800, 52, 10]


def test_the_open_bandit_logs_have_their_counts_and_known_estimates(tables):
    names = {"item": "item_id", "time": "timestamp", "propensity": "propensity_score"}
    for name, clicks in [("random", 46), ("bts", 69)]:
        log = read_impressions(tables / f"obd_{name}_men.csv", Columns(**names, click="click"))
        assert (len(log), len(log.item.names), log.reward.sum()) == (10_000, 34, clicks)
    values = [estimate.value for estimate in off_policy(log, 1 / 34)]
    assert values == pytest.approx([0.0030086, 0.0031894], abs=5e-8)
