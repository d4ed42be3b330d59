"""The estimates, on cases worked by hand, and the shared tables."""

import numpy as np
import pytest
import scipy.stats

from jaxreplay_agents.recommend import Columns, _estimates, off_policy, read_impressions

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


def test_ips_and_its_self_normalized_form_by_hand(read):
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
        estimates.append(_estimates.auc(scores, responded, users).estimate(users))
    wins = scipy.stats.mannwhitneyu(scores[responded], scores[~responded]).statistic
    assert estimates[-1].value == pytest.approx(wins / responded.sum() / (~responded).sum())
    value, low, high, _ = np.transpose(estimates)
    assert np.mean(high - low) / 2 == pytest.approx(1.96 * value.std(), rel=0.15)


def test_kuairand_has_its_published_counts(tables):
    columns = Columns(user="user_id", item="video_id", time="time_ms", click="is_click")
    log = read_impressions(tables / "kuairand.parquet", columns)
    episodes = log.episodes()
    assert (episodes.transitions, len(log.item.names), len(episodes)) == (94_784, 5564, 21_184)
    assert (np.bincount(log.user.codes) == 1).sum() == 4838


def test_the_open_bandit_logs_have_their_counts_and_known_estimates(tables):
    names = {"item": "item_id", "time": "timestamp", "propensity": "propensity_score"}
    for name, clicks in [("random", 46), ("bts", 69)]:
        log = read_impressions(tables / f"obd_{name}_men.csv", Columns(**names, click="click"))
        assert (len(log), len(log.item.names), log.reward.sum()) == (10_000, 34, clicks)
    values = [estimate.value for estimate in off_policy(log, 1 / 34)]
    assert values == pytest.approx([0.0030086, 0.0031894], abs=5e-8)
