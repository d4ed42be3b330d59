"""`jaxreplay recommend train` and `jaxreplay recommend top`."""

import argparse
import contextlib
import csv
import dataclasses
import json
import logging
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay_agents._base.errors import EXIT_INTERRUPTED, InputError
from jaxreplay_agents._base.files import is_archive
from jaxreplay_agents._cli.outputs import require_writable
from jaxreplay_agents.recommend import (
    Columns,
    Estimate,
    Impressions,
    Recommender,
    Report,
    read_impressions,
)
from jaxreplay_agents.recommend._columns import DATE_ORDERS, DECIMALS
from jaxreplay_agents.recommend._model import MODEL_FORMAT
from jaxreplay_agents.recommend._recommender import LOGGER
from jaxreplay_agents.recommend._vocabulary import FeatureValue, Labels

# A flag with these takes several values, and may be repeated.
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def train(args: argparse.Namespace) -> int:
    """Runs `recommend train`, and returns its exit status."""
    columns = _columns(args)
    model = Recommender(**_given(args, Recommender))
    if not 0 <= args.holdout < 1:
        raise InputError(f"--holdout is {args.holdout}, but it must be from 0 to below 1.")
    _check_out(args.out, overwrite=args.overwrite)
    log = read_impressions(args.logs, columns)
    _describe(log)
    earlier = log.earliest(1 - args.holdout)

    trial = Recommender(**_given(args, Recommender))
    report = None
    try:
        if len(earlier) < len(log):
            report = _report(trial, earlier, log, args)
        _say(f"Training the model to save, on all {len(log):,} rows. Compiling...")
        with _logging_to(logging.StreamHandler()):
            _fit(model, log, args)
    except KeyboardInterrupt:
        if model.losses:
            _save_interrupted(model, log, args.out)
        elif trial.losses:
            _save_interrupted(trial, earlier, args.out)
        else:
            raise
        return EXIT_INTERRUPTED
    model.save(args.out)
    _say(f"Wrote the model to {args.out}")

    if args.json:
        _print_json(model, report)
    elif report is None:
        print("No rows were held out, so there is no report.")
    return 0


def _columns(args: argparse.Namespace) -> Columns:
    arguments = _given(args, Columns)
    if args.reward_values:
        arguments["reward_values"] = _pairs("--reward-values", "LABEL=X", args.reward_values)
    return Columns(**arguments)


def _describe(log: Impressions) -> None:
    """Tells the user what was read, and what the log lacks."""
    _say(f"Read {log}.")
    if log.user is None:
        _say("Without --user, each row is its own episode.")
    for name, values in log.features.items():
        empty = values.codes < 0 if isinstance(values, Labels) else np.isnan(values)
        if empty.any():
            _say(f"Rows where {name!r} is empty, and so counts as unknown: {empty.sum():,}.")


def _print_json(model: Recommender, report: Report | None) -> None:
    facts = None if report is None else {**vars(report), "verdict": report.verdict}
    results = {"gamma": model.gamma, "losses": model.losses, "report": _for_json(facts)}
    print(json.dumps(results, indent=2))


def _report(
    trial: Recommender, earlier: Impressions, log: Impressions, args: argparse.Namespace
) -> Report:
    """Trains `trial` on the earlier rows, and reports on the rest."""
    _say(f"Training on the earliest {len(earlier):,}, to report on the rest. Compiling...")
    with _logging_to(logging.NullHandler()):  # The report says what this one did.
        _fit(trial, earlier, args)
    report = trial.evaluate(log)
    if not args.json:
        print(f"Of a model trained on the earliest {len(earlier):,} rows:\n{report}", flush=True)
    return report


def _fit(model: Recommender, log: Impressions, args: argparse.Namespace) -> None:
    """Trains a model, and tells the user of each epoch."""

    def show(epoch: int, total: int, loss: float, *_: float) -> None:
        if epoch == 1 and args.gamma is None and log.user is not None:
            gain = "a gain" if model.gamma else "no gain"
            _say(f"Validation found {gain} from a discount, so gamma is {model.gamma:g}.")
        _say(f"Epoch {epoch} of {total}: loss {loss:.4g}")

    model.train(
        log, epochs=args.epochs, max_steps_per_epoch=args.max_steps_per_epoch, callback=show
    )


@contextlib.contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    LOGGER.addHandler(handler)
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)


def _save_interrupted(model: Recommender, log: Impressions, path: Path) -> None:
    model.save(path)
    epoch = len(model.losses)
    _say(f"Interrupted. Wrote the model of epoch {epoch}, on {len(log):,} rows, to {path}")


def top(args: argparse.Namespace) -> int:
    """Runs `recommend top`, and returns its exit status."""
    model = Recommender.load(args.model)
    history, features = _user_state(model, args)
    chosen = model.top(
        history, features, k=args.k, epsilon=args.epsilon, seed=args.seed, unseen=args.unseen
    )
    if not chosen:
        _say("The user has seen every item that the model knows.")
    # With the default line ending, the writer would not quote a lone carriage return.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    print("rank,item,value")
    for rank, (item, value) in enumerate(chosen, 1):
        writer.writerow([rank, _spreadsheet_safe(item), float(f"{value:.6g}")])
    return 0


def _user_state(
    model: Recommender, args: argparse.Namespace
) -> tuple[list[tuple[str, Any]], dict[str, FeatureValue]]:
    """Returns the history and the features: any from the log, and then those from the flags."""
    if (args.user is None) != (args.log is None):
        raise InputError("--user and --log go together.")
    history: list[tuple[str, Any]] = []  # A reward from a flag is text, which `top` checks.
    features: dict[str, FeatureValue] = {}
    if args.log:
        history, features = read_impressions(args.log, model.columns).latest(args.user)
        if not history:
            _say(f"The log has no user {args.user!r}, so this is for a new user.")

    known = set(map(str, model.items))
    for text in args.history:
        if text in known or "=" not in text:
            history.append((text, 0))
        else:
            item, reward = text.rsplit("=", 1)
            history.append((item, reward))
    unseen = [item for item, _ in history[-model.max_history :] if item not in known]
    if unseen:
        _say(f"Only the rewards count for items that the model has not seen: {unseen}.")
    features.update(_pairs("--features", "NAME=VALUE", args.features))
    return history, features


def _pairs(flag: str, form: str, texts: list[str]) -> dict[str, str]:
    """Returns a flag's words of the form NAME=VALUE as a dict."""
    for text in texts:
        if "=" not in text:
            raise InputError(f"{flag} takes {form}, not {text!r}.")
    return dict(text.split("=", 1) for text in texts)


def _spreadsheet_safe(item: str | int) -> str | int:
    """Returns an id, with a quote before it if a spreadsheet would run it as a formula."""
    return f"'{item}" if isinstance(item, str) and item[:1] in "=+-@" else item


def _check_out(path: Path, *, overwrite: bool) -> None:
    """Raises unless the model can be saved there, at the cost of no file that the user wants."""
    if is_archive(path, MODEL_FORMAT):
        if not overwrite:
            raise InputError(f"{path} holds a model. Pass another --out, or --overwrite.")
    elif os.path.lexists(path):
        raise InputError(f"{path} exists and is not a model. Pass another --out.")
    require_writable(path.parent, out=path)


def _given(args: argparse.Namespace, dataclass: type) -> dict[str, Any]:
    """Returns the flags that were given and that are fields of this dataclass."""
    names = [field.name for field in dataclasses.fields(dataclass)]
    values = {name: getattr(args, name, None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _for_json(value: object) -> object:
    """Returns the value with each `Estimate` as a dict, and each NaN as None."""
    if isinstance(value, Estimate):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _for_json(each) for name, each in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def add_train_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="CSV, Parquet or JSON")
    add = parser.add_argument_group("columns").add_argument
    for flag, meaning in {
        "--item": "what was shown",
        "--time": "when: a date, an epoch time or a counter",
        "--user": "who saw it (default: each row is its own episode)",
        "--reward": "what it earned; or else name --click, --conversion or both",
        "--click": "0, 1 or a count",
        "--conversion": "0, 1 or a count",
        "--propensity": "the probability with which the item was chosen",
    }.items():
        add(flag, metavar="NAME", required=flag in ("--item", "--time"), help=meaning)
    add("--click-value", type=float, metavar="X", help="what a click is worth (default: 1)")
    add("--conversion-value", type=float, metavar="X", help="and a conversion (default: 1)")
    add("--user-features", **_MANY, metavar="NAME", help="numbers or labels about the user")
    add("--context-features", **_MANY, metavar="NAME", help="numbers or labels about the occasion")
    add("--categories", **_MANY, metavar="NAME", help="features that only look like numbers")
    add("--clock", action="store_true", help="add the hour and the weekday to the context")
    add("--decimal", choices=DECIMALS, metavar="MARK", help="'.' or ',', if the file is ambiguous")
    add("--date-order", choices=DATE_ORDERS, help="for dates like 01/02/2024")
    add("--reward-values", **_MANY, metavar="LABEL=X", help="if --reward holds labels, their worth")
    add("--no-header", dest="header", action="store_false", help="each NAME is a number, from 1")

    add = parser.add_argument_group("training").add_argument
    add("--gamma", type=float, metavar="X", help="the discount (default: 0.9 or 0, by validation)")
    add("--max-history", type=int, metavar="N", help="impressions in a state (default: 10)")
    add("--truncate", action="store_true", help="a user's last row is cut short, not terminal")
    add("--epochs", type=int, default=10, metavar="N", help="default: 10")
    add("--max-steps-per-epoch", type=int, metavar="N", help="default: no cap")
    add("--weight-decay", type=float, metavar="X", help="against overfitting (default: 0.25)")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--holdout", type=float, default=0.2, metavar="X", help="share to report on (default: 0.2)")
    add("--out", type=Path, default="recommender.npz", metavar="FILE", help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace the model that --out holds")
    add("--json", action="store_true", help="print the losses and the report as JSON")


def add_top_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="the --out of 'recommend train'")
    add("--history", **_MANY, default=[], metavar="ITEM[=REWARD]", help="oldest first")
    add("--features", **_MANY, default=[], metavar="NAME=VALUE", help="default: unknown")
    add("--user", metavar="ID", help="start from this user's history and features in --log")
    add("--log", **_MANY, type=Path, metavar="LOG", help="with the columns of training")
    add("-k", type=int, default=10, metavar="N", help="how many items (default: 10)")
    add("--epsilon", type=float, metavar="X", help="the chance that a place goes to a random item")
    add("--seed", type=int, metavar="N", help="repeats the random choices")
    add("--unseen", action="store_true", help="leave out the items of the user's whole history")
