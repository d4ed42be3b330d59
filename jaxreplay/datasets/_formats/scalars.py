"""A table's columns of one value a row: its rewards, flags, labels and counters, read whole."""

from typing import Any, NamedTuple

import numpy as np

from jaxreplay.datasets import _columns
from jaxreplay.datasets._files.forward import Forward
from jaxreplay.datasets._formats import ends, roles
from jaxreplay.datasets._reading import Reading

Named = dict[str, np.ndarray]  # Columns of `[rows]`, by their names in the file.

# Kinds of dtype.
_NUMBERS = "biuf"
_LABELS = "biufOSU"


class Scalars(NamedTuple):
    """The columns that a file has for each role, in the file's order of rows."""

    rows: int
    reward: np.ndarray | None
    flags: ends.Flags
    episode: Named
    env: Named
    step: Named
    clock: Named


def read(file: Any, names: roles.Roles, rows: int, reading: Reading) -> Scalars:
    """Reads and checks the columns of an open file."""

    def required(role: str, check: Any) -> np.ndarray:
        (name,) = names[role]
        values = file[name]
        _refuse_two_axes(name, values, rows)
        return check(name, values, rows)

    def cues(role: str, kinds: str) -> Named:
        """A name such as `env` may also be that of a setting, or `masks` that of pictures."""
        picked = role in reading.fields
        usable = [n for n in names.get(role, ()) if picked or _is_per_row(file, n, rows, kinds)]
        return {name: _values(name, file[name], rows, kinds) for name in usable}

    if "reward" not in names and "reward" not in reading.fields.declined:
        _refuse_unknown_rewards(file, names, rows)
    reward = required("reward", _columns.rewards) if "reward" in names else None
    flags = {role: required(role, _columns.flags) for role in ends.FLAGS if role in names}
    if "terminated" in flags and "terminated" not in reading.fields:
        _refuse_rlds_steps(list(file), names["terminated"][0], flags["terminated"])

    for role in ("continues", "valids"):
        for name, values in cues(role, _NUMBERS).items():
            flags |= _inverted(role, name, values)
    step = cues("step", _NUMBERS)
    clock = cues("clock", _NUMBERS)
    for name, values in list(step.items()):
        if "step" not in reading.fields and (values != values.round()).any():  # Perhaps a duration.
            clock[name] = step.pop(name)
    return Scalars(
        rows=rows,
        reward=reward,
        flags=flags,
        episode=cues("episode", _LABELS),
        env=cues("env", _LABELS),
        step=step,
        clock=clock,
    )


def _is_per_row(file: Any, name: str, rows: int, kinds: str) -> bool:
    try:
        column = file.forward(name)
    except _columns.BadValue:  # An unknown label would leave its row in the wrong episode.
        if kinds == _LABELS:
            raise
        return False
    except ValueError:  # It is pickled, or no array.
        return False
    if not isinstance(column, Forward) or column.shape not in ((rows,), (rows, 1)):
        return False
    return column.rows(0, 1).dtype.kind in kinds


def _values(name: str, values: Any, rows: int, kinds: str) -> np.ndarray:
    if isinstance(values, np.ndarray) and kinds == _LABELS and values.dtype.kind in "OSU":
        values = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    return _columns.scalars(name, values, rows)


def _inverted(role: str, name: str, values: np.ndarray) -> ends.Flags:
    """Returns the flag that is set where a column is 0, unless its values show it to be no flag."""
    nonzero = values[values != 0]
    if roles.plain(name).startswith("discount"):
        is_flag = len(nonzero) < len(values) and (nonzero == nonzero[:1]).all()
        return {"no_discount": values == 0} if is_flag and (nonzero <= 1).all() else {}
    flag = "masked" if role == "continues" else "invalid"
    return {flag: values == 0} if (nonzero == 1).all() else {}


def _refuse_two_axes(name: str, values: Any, rows: int) -> None:
    shape: tuple[int, ...] = values.shape if isinstance(values, np.ndarray) else ()
    if len(shape) > 1 and shape[0] == rows and shape[1] > 1:
        raise ValueError(
            f"{name} has shape {shape}, but it needs one value for each of {rows} rows. If the "
            "axes are time and environment, merge them in every array, and add a column env with "
            "each row's environment. If they are episode and time, add a column episode."
        )


def _refuse_unknown_rewards(file: Any, names: roles.Roles, rows: int) -> None:
    """A name such as `reward_total` may be that of a step's reward, or of a running sum."""
    for name in roles.like_rewards(list(file), names):
        # A CSV file holds only the columns that have a role, and all are of one value a row.
        if name not in file or _is_per_row(file, name, rows, _NUMBERS):
            raise ValueError(
                f"it has no column of a usual name for rewards, but it has {name}. If that is each "
                f'step\'s reward, pass fields={{"reward": "{name}"}} (--fields reward=NAME). '
                'If the log has none, pass fields={"reward": None} (--fields reward=).'
            )


def _refuse_rlds_steps(present: list[str], name: str, terminated: np.ndarray) -> None:
    """RLDS and Dreamer flag the final observation, and put a step's reward on different rows."""
    if name == "is_terminal" and "is_first" in present and terminated.any():
        raise ValueError(
            "with is_first and is_terminal, an episode's last row is usually its final "
            "observation, and no step. Move each reward and flag to the row of the action that "
            'led to it, if they are not there, and pass fields={"terminated": "is_terminal"}.'
        )
