"""Training, recommending, the model's file and the commands."""

import copy
import csv
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest

from jaxreplay_agents._cli import recommend
from jaxreplay_agents.cli import main
from jaxreplay_agents.recommend import Columns, Recommender, read_impressions

# Written by the code of its day, with random parameters, and never to be regenerated.
FORMAT_1 = Path(__file__).parents[1] / "formats" / "recommender_format_1.npz"
# Trained and saved by the code of their day, each beside the answers that it then gave.
TRAINED = [FORMAT_1.with_name(f"recommender_format_{n}_trained.npz") for n in (1, 2)]
NAMES = {"user": "user", "item": "item", "time": "time", "reward": "paid"}
FLAGS = [f"--{role}={name}" for role, name in NAMES.items()]
COLUMNS = Columns(**NAMES, propensity="odds", user_features=["land"])
OPTIONS = ["--propensity=odds", "--user-features=land", "--gamma=0", "--weight-decay=0.01"]
LOUD, QUIET = 2**63 + 1, 7

pytestmark = pytest.mark.usefixtures("quick_compile")


def write(path, rows, header=("user", "item", "time", "paid", "odds", "land")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Two ads a user. Loud pays double, but nothing after it pays. In FR the first pays 1 more."""
    rows = []
    for user in range(1000):
        first, second = (LOUD if user >> bit & 1 else QUIET for bit in (0, 1))
        land, bonus = ("FR", 1) if user & 4 else ("DE", 0)
        rows.append((user, first, 2 * user, (1 if first == LOUD else 0.5) + bonus, 0.5, land))
        paid = 0 if first == LOUD else 2 if second == LOUD else 1
        rows.append((user, second, 2 * user + 1, paid, 0.5, land))
    return write(tmp_path_factory.mktemp("ads") / "ads.csv", rows)


@pytest.fixture(scope="module")
def log(path):
    return read_impressions(path, COLUMNS)


@functools.cache
def trained(log, gamma):
    model = Recommender(gamma=gamma, weight_decay=0.01)
    model.train(log.earliest(0.8))
    return model


@pytest.mark.parametrize(("gamma", "quiet"), [(0, 0.5), (0.9, 0.5 + 0.9 * 2)])
def test_learned_item_values_match_those_worked_by_hand(log, gamma, quiet):
    model = trained(log, gamma)
    for history, land, expected in [
        ([], "DE", {LOUD: 1, QUIET: quiet}),
        ([], "FR", {LOUD: 2, QUIET: quiet + 1}),
        ([(QUIET, 0.5)], "DE", {LOUD: 2, QUIET: 1}),
        ([(LOUD, 1)], "DE", {LOUD: 0, QUIET: 0}),
    ]:
        assert dict(model.top(history, {"land": land})) == pytest.approx(expected, abs=0.1)
    assert model.top(features={"land": "DE"}, k=1)[0][0] == (QUIET if gamma else LOUD)


@pytest.mark.slow
def test_item_values_do_not_diverge_with_many_items_of_few_rows(tmp_path):
    # Half of the rows pay 1 whatever is shown, and a user leaves after each with probability 0.2.
    rng = np.random.default_rng(0)
    users, rows = np.cumsum(rng.random(4000) < 0.2), np.arange(4000)
    table = np.column_stack([users, rng.integers(2000, size=4000), rows, rng.random(4000) < 0.5])
    log = read_impressions(write(tmp_path / "log", table, NAMES.values()), Columns(**NAMES))
    model = Recommender(gamma=0.9)
    model.train(log)
    assert model.top(k=1)[0][1] == pytest.approx(0.5 / (1 - 0.9 * 0.8), rel=0.6)


def test_training_goes_on_from_a_file_and_calls_back_after_each_epoch(log, tmp_path):
    first, calls = trained(log, 0.9), []
    first.save(tmp_path / "model")
    model = Recommender.load(tmp_path / "model")
    assert model.top([(QUIET, 1)]) == first.top([(QUIET, 1)])

    model.epsilon, model.epsilon_decay = 1, 0.5
    losses = model.train(log.earliest(0.8), callback=lambda *told: calls.append(told))
    assert losses[:10] == first.losses
    assert losses[10] < losses[0] / 4
    assert calls == [(i, 10, losses[9 + i], 0.5**i, i / 10) for i in range(1, 11)]


def test_further_training_adds_new_items_and_a_cap_shortens_the_epochs(log, path, tmp_path):
    renamed = tmp_path / "renamed.csv"
    renamed.write_text(path.read_text().replace(str(LOUD), "new"))
    model = copy.deepcopy(trained(log, 0))
    model.learning_rate = 0.001
    model.train(read_impressions(renamed, COLUMNS).earliest(0.8), epochs=1, max_steps_per_epoch=1)
    assert model.items == [str(QUIET), str(LOUD), "new"]
    # Adam's first step moves each parameter by the rate, and a whole epoch would move far more.
    before, after = trained(log, 0)._model.params, model._model.params
    assert abs(after["hidden_kernel"] - before["hidden_kernel"]).max() == pytest.approx(1e-3, 0.01)


@pytest.mark.slow
def test_a_loaded_model_trains_on_as_the_one_that_was_saved(log, tmp_path):
    trained(log, 0).save(tmp_path / "model")
    models = copy.deepcopy(trained(log, 0)), Recommender.load(tmp_path / "model")
    for model in models:
        model.train(log.earliest(0.8))
    assert models[0].top([(QUIET, 0.5)]) == models[1].top([(QUIET, 0.5)])


def test_validation_keeps_a_discount_that_earns_more_later(log, caplog, tmp_path):
    model = Recommender(weight_decay=0.01)
    model.train(log.earliest(0.8))
    model.save(tmp_path / "model")
    assert caplog.messages == []
    assert Recommender.load(tmp_path / "model").gamma == 0.9
    assert model.top() == trained(log, 0.9).top()


def test_a_user_who_returns_after_the_cut_has_not_left(tmp_path):
    rows = [("ann", 1), ("bob", 2), ("cy", 3), ("bob", 4), ("dee", 5), ("ann", 6)]
    path = write(tmp_path / "log", [(user, "hat", time, 1, 0.5, "DE") for user, time in rows])
    early = read_impressions(path, COLUMNS).earliest(5 / 6)

    def endings(log):
        steps = log.episodes().steps
        last = steps.terminated | steps.truncated
        return dict(zip(log.user.text(last), steps.terminated[last].tolist(), strict=True))

    assert endings(early) == {"ann": False, "bob": True, "cy": True, "dee": True}
    assert endings(early.earliest(3 / 5)) == {"ann": False, "bob": False, "cy": True}


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [None, 0.9])
def test_where_only_the_item_matters_train_ranks_by_popularity_and_says_so(tmp_path, capsys, gamma):
    rng = np.random.default_rng(0)
    items, lands = rng.choice(["a", "b"], 2000), np.repeat(rng.choice(["DE", "FR"], 1000), 2)
    paid = (rng.random(2000) < np.where(items == "a", 0.6, 0.3)).astype(int)
    rows = [(row // 2, items[row], row, paid[row], 0.5, lands[row]) for row in range(2000)]
    command = ["recommend", "train", str(write(tmp_path / "log", rows)), *FLAGS]
    options = [option for option in OPTIONS if "gamma" not in option]
    options += [f"--gamma={gamma}"] if gamma else []
    assert main([*command, *options, f"--out={tmp_path}/m"]) == 0
    report, said = capsys.readouterr()
    assert said.count("ranks items by popularity") == report.count("ranks items by popularity") == 1
    assert "too thin" not in report
    assert ("only adds noise" in said) == ("--gamma 0" in said) == bool(gamma)
    assert Recommender.load(tmp_path / "m").gamma == (gamma or 0)

    # The saved model has seen every row.
    earned = [paid[items == item] for item in "ab"]
    a, b = ((x.sum() + 10 * paid.mean()) / (len(x) + 10) for x in earned)
    for history in ([], [("a", 1)], [("b", 0)]):
        values = dict(Recommender.load(tmp_path / "m").top(history, {"land": "FR"}))
        assert values["a"] - values["b"] == pytest.approx(a - b, abs=1e-5)


def test_the_report_is_on_later_rows_and_knows_each_policys_reward(log):
    model = trained(log, 0)
    report = model.evaluate(log)
    assert (report.rows, report.responses, report.unseen) == (400, 300, 0)
    assert report.logged_reward.value == report.ips["uniform"].value == pytest.approx(1)
    # Always loud: 1.5 on a user's first row, and 2 on the half of second rows that follow a quiet.
    assert report.ips["popularity"].value == report.snips["model"].value == pytest.approx(1.25)
    # Only after a loud first ad does a user have a row with no response. Both put loud first, which
    # wins against a quiet second ad and ties with a loud one. With the discount, quiet is first.
    assert (report.auc["model"].value, report.auc["popularity"].value) == pytest.approx((0.75,) * 2)
    assert report.verdict == "The data is too thin to tell the model from popularity."
    patient = trained(log, 0.9).evaluate(log)
    assert patient.auc["model"].value == pytest.approx(0.25)
    assert patient.verdict == "The model ranks responses worse than popularity."
    assert "later rewards" in str(patient)

    assert model.evaluate(log.earliest(0.805)).verdict.startswith("The data is too thin to tell")
    with pytest.raises(ValueError, match="no row is later"):
        model.evaluate(log.earliest(0.8))


def documented_values(items, rewards, labels, numbers, path=FORMAT_1):
    """docs/formats.md's account of the file, for a history of 3. None is an unseen item."""
    with np.load(path) as file:
        p = {"trust": 1, "item_priors": 0, "item_shares": np.zeros(3), "reward_centre": 0}
        p |= {name.removeprefix("params/"): file[name] for name in file}
    header = json.loads(str(p["header"]))
    n, gap = len(items), [0] * (3 - len(items))
    e = np.array([[0, 0] if item is None else p["item_inputs"][item] for item in items])
    r = np.arcsinh((np.array(rewards) - p["reward_centre"]) / header["scale"])
    liked, label = r @ e / (n + 1), p["label_inputs"][labels].sum(axis=0)
    x = [e.sum(axis=0) / (n + 1) ** 0.5, e[-1], liked, label, gap, [1] * n, gap, r]
    x = np.hstack([*x, r.sum() / (n + 1), 1 / (n + 1), numbers])
    y = np.maximum(x @ p["hidden_kernel"] + p["hidden_bias"], 0) @ p["output_kernel"]
    base, taste, repeats = np.split(y + p["output_bias"], [1, 3])
    gain = p["item_biases"] + p["item_vectors"] @ np.tanh(taste + label + liked)
    for item, repeat in zip(items, repeats[len(gap) :], strict=True):
        if item is not None:
            gain[item] += repeat
    q = base + p["item_priors"] + p["trust"] * gain + (1 - p["trust"]) * (p["item_shares"] @ gain)
    values = zip(header["vocabulary"]["items"], header["scale"] * q, strict=True)
    return pytest.approx(dict(values), abs=1e-5)


@pytest.mark.parametrize("saved", TRAINED, ids=lambda path: path.stem)
def test_an_old_model_file_gives_its_recorded_answers_also_when_saved_again(saved, tmp_path):
    Recommender.load(saved).save(tmp_path / "again")
    for model in map(Recommender.load, (saved, tmp_path / "again")):
        for history, features, answer in json.loads(saved.with_suffix(".json").read_text()):
            top = model.top(history, features)
            assert [item for item, _ in top] == list(answer)
            assert dict(top) == pytest.approx(answer, abs=1e-5)


def test_a_file_of_format_2_means_what_the_manual_says():
    with np.load(TRAINED[1]) as file:
        assert 0 < file["params/trust"] < 1  # Or a term of the formula would go untested.
    top = Recommender.load(TRAINED[1]).top([("sock", 1), ("never seen", 0)], {"land": "FR"})
    assert dict(top) == documented_values([2, None], [1, 0], [1], [0], TRAINED[1])


def test_a_file_of_format_1_still_opens_and_means_what_the_manual_says():
    model = Recommender.load(FORMAT_1)
    assert (model.losses, model.columns.reward) == ([0.5, 0.25], "paid")
    history = [("hat", 9), ("sock", 1), ("never seen", 4), ("sock", 0)]
    top = model.top(history, {"age": 55, "land": "FR", "device": "phone"})
    assert dict(top) == documented_values([2, None, 2], [1, 4, 0], [1, 2], [1.5])
    assert top == sorted(top, key=lambda pair: -pair[1])
    assert dict(model.top([("hat", 3)], {"land": "Mars"})) == documented_values([0], [3], [], [0])


def test_rounding_does_not_set_a_model_that_ranks_by_popularity_apart_from_it(tmp_path):
    with np.load(TRAINED[1]) as original:
        np.savez(tmp_path / "model.npz", **{**original, "params/trust": np.zeros(1)})
    model, rng = Recommender.load(tmp_path / "model.npz"), np.random.default_rng(0)
    rows = [(0, rng.choice(model.items), 10**4 + n, rng.integers(2), 30, "DE") for n in range(999)]
    path = write(tmp_path / "log", rows, (*NAMES.values(), "age", "land"))
    log = read_impressions(path, dataclasses.replace(model.columns, user=None))
    assert model.evaluate(log).auc["difference"] == (0, 0, 0, False)


@pytest.mark.parametrize("value", [None, np.nan, "NA", "null", ""])
def test_top_takes_a_number_that_is_missing_for_unknown(value):
    model = Recommender.load(FORMAT_1)
    assert dict(model.top([("hat", 3)], {"age": value})) == documented_values([0], [3], [], [0])


@pytest.mark.parametrize(
    ("times", "stored"),
    [
        ((20240130, 20240131, 20240201), 20240131 * 10**6),
        ((2024013113, 2024013114, 2024013115), 2024013114 * 10**6),
        ((202401311404, 202401311405, 202401311406), 202401311405 * 1000),
        ((1706709599, 1706709600, 1706709601), 1706709600 * 10**6),
    ],
)
def test_a_file_that_took_compact_times_for_epoch_times_still_knows_its_later_rows(
    tmp_path, times, stored
):
    with np.load(FORMAT_1) as original:
        text = json.dumps(json.loads(str(original["header"])) | {"trained_until": stored})
        np.savez(tmp_path / "model.npz", **{**original, "header": text})
    model = Recommender.load(tmp_path / "model.npz")
    rows = [("ann", "hat", time, 1, 30, "DE", "tv") for time in times]
    path = write(tmp_path / "log", rows, (*NAMES.values(), "age", "land", "device"))
    assert model.evaluate(read_impressions(path, model.columns)).rows == 1


def test_epsilon_gives_a_place_to_a_random_item_and_never_repeats_one():
    model = Recommender.load(FORMAT_1)
    lists = [model.top(epsilon=0.6, seed=seed) for seed in range(400)]
    assert all(sorted(each) == sorted(model.top()) for each in lists)
    assert np.mean([each[0] == model.top()[0] for each in lists]) == pytest.approx(0.6, abs=0.08)
    assert lists[1] == model.top(epsilon=0.6, seed=1)


@pytest.mark.parametrize("epsilon", [0, 1])
def test_unseen_leaves_out_the_whole_history_and_changes_no_value(epsilon):
    model = Recommender.load(FORMAT_1)
    history = [("hat", 1), ("sock", 0), ("never seen", 1), ("sock", 0)]  # A state holds the last 3.
    top = model.top(iter(history), unseen=True, epsilon=epsilon)
    assert top == [pair for pair in model.top(history) if pair[0] == "=1+1"]
    assert model.top(unseen=True) == model.top()
    assert model.top([*history, ("=1+1", 0)], unseen=True, epsilon=epsilon) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: Recommender().top(), "untrained"),
        (lambda _: Recommender(gamma=1.5), "gamma is 1.5"),
        (lambda model: model.top(["hat"]), "pairs of an item and its reward"),
        (lambda model: model.top([("hat", np.nan)]), "the reward of 'hat' is nan"),
        (lambda model: model.top(features={"Age": 3}), "no feature 'Age'"),
        (lambda model: model.top(k=0), "k is 0"),
    ],
)
def test_the_recommender_names_a_bad_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(Recommender.load(FORMAT_1))


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"version": 3}, {}, "in format 3, but this release reads formats 1 to 2"),
        ({"format": "jaxreplay-policy"}, {}, "not a jaxreplay recommender"),
        ({}, {"popularity": np.array([print])}, "not a jaxreplay recommender"),
        ({}, {"params/item_biases": np.zeros(2)}, "arrays do not match its header"),
    ],
)
def test_a_newer_pickled_or_damaged_file_is_refused(tmp_path, header, arrays, message):
    with np.load(FORMAT_1) as original:
        text = json.dumps(json.loads(str(original["header"])) | header)
        np.savez(tmp_path / "model.npz", **{**original, "header": text, **arrays})
    with pytest.raises(ValueError, match=message):
        Recommender.load(tmp_path / "model.npz")


@pytest.mark.slow
def test_the_train_command_saves_the_model_that_python_trains(log, path, tmp_path, capsys):
    command = ["recommend", "train", str(path), *FLAGS, *OPTIONS]
    assert main([*command, "--json", f"--out={tmp_path}/m"]) == 0
    printed = json.loads(capsys.readouterr().out)
    whole = Recommender(gamma=0, weight_decay=0.01)
    assert printed["losses"] == whole.train(log)
    assert printed["report"]["ips"]["model"]["value"] == pytest.approx(1.25)
    assert Recommender.load(tmp_path / "m").top() == whole.top()


@pytest.mark.slow
def test_the_train_command_replaces_a_model_only_if_told_to(path, tmp_path, capsys):
    out = tmp_path / "m"
    out.write_bytes(FORMAT_1.read_bytes())
    command = ["recommend", "train", str(path), *FLAGS, *OPTIONS, "--holdout=0", f"--out={out}"]
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert out.read_bytes() == FORMAT_1.read_bytes()
    assert main([*command, "--overwrite"]) == 0
    assert Recommender.load(out).items == [QUIET, LOUD]


def test_ctrl_c_keeps_the_last_finished_epoch(log, path, tmp_path, monkeypatch):
    def say(message):
        if message.startswith("Epoch 2"):
            raise KeyboardInterrupt

    monkeypatch.setattr(recommend, "_say", say)
    assert main(["recommend", "train", str(path), *FLAGS, *OPTIONS, f"--out={tmp_path}/m"]) == 130
    assert Recommender.load(tmp_path / "m").losses == trained(log, 0).losses[:2]


def test_the_train_command_replaces_no_file_but_a_model(path, capsys):
    before = path.read_bytes()
    assert main(["recommend", "train", str(path), *FLAGS, f"--out={path}"]) == 2
    assert "exists and is not a model" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_the_top_command_finds_a_user_in_the_log_and_keeps_ids_from_becoming_formulas(
    tmp_path, capsys
):
    header = (*NAMES.values(), "age", "land", "device")
    rows = [("ann", "sock", 1, 2, "", "FR", "tv"), ("bob", "hat", 2, 0, 30, "DE", "tv")]
    command = ["recommend", "top", str(FORMAT_1), "--log", str(write(tmp_path / "a", rows, header))]
    assert main([*command, "--user=ann", "--history", "hat=3", "--features", "device=phone"]) == 0
    printed = {
        r["item"]: float(r["value"]) for r in csv.DictReader(capsys.readouterr().out.split())
    }
    printed["=1+1"] = printed.pop("'=1+1")
    assert printed == documented_values([2, 0], [2, 3], [1, 2], [0])

    assert main([*command, "--user=ann", "--history", "=1+1", "--unseen"]) == 0
    assert [row["item"] for row in csv.DictReader(capsys.readouterr().out.split())] == ["hat"]
    assert main([*command, "--user=ann", "--history", "=1+1", "hat", "--unseen"]) == 0
    assert "has seen every item" in capsys.readouterr().err

    assert main([*command, "--user=eve", "-k", "1"]) == 0
    assert "no user 'eve'" in capsys.readouterr().err
