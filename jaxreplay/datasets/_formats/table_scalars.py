"""Reads all rows of a table's columns of one value a row: rewards, flags, labels and counters."""

from typing import NamedTuple

import numpy as np

from jaxreplay._common.pytrees import PyTree
from jaxreplay.datasets import _columns
from jaxreplay.datasets._columns import NUMBER_KINDS
from jaxreplay.datasets._fields import Fields, Roles
from jaxreplay.datasets._files.column_file import ColumnFile
from jaxreplay.datasets._files.row_reader import RowReader
from jaxreplay.datasets._formats import table_roles
from jaxreplay.datasets._formats.table_flags import LOGGED_FLAGS, Flags

NamedColumns = dict[str, np.ndarray]  # Columns of [rows], by their names in the file.

_TEXT_KINDS = "OSU"  # The values of `dtype.kind` for objects, bytes and strings.


class Scalars(NamedTuple):
    """The columns that a file has for each role, in the file's order of rows."""

    rows: int
    reward: np.ndarray | None
    flags: Flags
    episode: NamedColumns
    env: NamedColumns
    step: NamedColumns
    clock: NamedColumns


def read(file: ColumnFile, roles: Roles, rows: int, fields: Fields) -> Scalars:
    """Reads and checks the columns of an open file."""

    def read_hints(role: str, *, are_labels: bool = False) -> NamedColumns:
        """Returns a role's columns, less any that were found by name and prove to be no such one.

        A name such as `env` may also be that of a setting, or `masks` that of pictures.
        """
        names = roles.get(role, [])
        if role not in fields:
            names = [name for name in names if _has_one_value_a_row(file, name, rows, are_labels)]
        return {name: _read_hint(file, name, rows, are_labels) for name in names}

    reward = _read_reward(file, roles, rows, fields)
    flags = _read_logged_flags(file, roles, rows, fields)
    for role in ("continues", "valids"):
        for name, values in read_hints(role).items():
            flags |= _flag_of_zeros(role, name, values)

    step = read_hints("step")
    clock = read_hints("clock")
    if "step" not in fields:
        for name, values in list(step.items()):
            if (values != values.round()).any():  # It counts nothing, and may be a duration.
                clock[name] = step.pop(name)
    return Scalars(
        rows=rows,
        reward=reward,
        flags=flags,
        episode=read_hints("episode", are_labels=True),
        env=read_hints("env", are_labels=True),
        step=step,
        clock=clock,
    )


def _read_reward(file: ColumnFile, roles: Roles, rows: int, fields: Fields) -> np.ndarray | None:
    """Returns float32[rows], or None if the file has no rewards or they are not wanted."""
    if "reward" in roles:
        (name,) = roles["reward"]
        return _columns.as_floats(name, _read_single_axis(file, name, rows), rows)
    if "reward" not in fields.excluded:
        _require_no_unknown_rewards(file, roles, rows)
    return None


def _require_no_unknown_rewards(file: ColumnFile, roles: Roles, rows: int) -> None:
    """Raises for a column such as `reward_total`, which may be a step's reward or a running sum."""
    for name in table_roles.columns_named_like_rewards(list(file), roles):
        # A CSV file holds only the columns that have a role, and all are of one value a row.
        if name not in file or _has_one_value_a_row(file, name, rows, is_label=False):
            raise ValueError(
                f"it has no column of a usual name for rewards, but it has {name}. If that is each "
                f'step\'s reward, pass fields={{"reward": "{name}"}} (--fields reward=NAME). '
                'If the log has none, pass fields={"reward": None} (--fields reward=).'
            )


def _read_logged_flags(file: ColumnFile, roles: Roles, rows: int, fields: Fields) -> Flags:
    """Returns those of `LOGGED_FLAGS` that the file has."""
    flags = {}
    for role in LOGGED_FLAGS:
        if role in roles:
            (name,) = roles[role]
            flags[role] = _columns.as_flags(name, _read_single_axis(file, name, rows), rows)

    # RLDS and Dreamer flag the final observation, and put a step's reward on different rows.
    has_rlds_names = roles.get("terminated") == ["is_terminal"] and "is_first" in list(file)
    if has_rlds_names and "terminated" not in fields and flags["terminated"].any():
        raise ValueError(
            "with is_first and is_terminal, an episode's last row is usually its final "
            "observation, and no step. Move each reward and flag to the row of the action that "
            'led to it, if they are not there, and pass fields={"terminated": "is_terminal"}.'
        )
    return flags


def _read_single_axis(file: ColumnFile, name: str, rows: int) -> PyTree:
    """Returns a column, and raises with advice if it has several values in each row."""
    values = file[name]
    shape: tuple[int, ...] = values.shape if isinstance(values, np.ndarray) else ()
    if len(shape) > 1 and shape[0] == rows and shape[1] > 1:
        raise ValueError(
            f"{name} has shape {shape}, but it needs one value for each of {rows} rows. If the "
            "axes are time and environment, merge them in every array, and add a column env with "
            "each row's environment. If they are episode and time, add a column episode."
        )
    return values


def _has_one_value_a_row(file: ColumnFile, name: str, rows: int, is_label: bool) -> bool:
    """Returns whether a column has one number in each row. A label may also be text."""
    try:
        column = file.row_reader(name)
    except _columns.BadValue:
        if is_label:  # An unknown label would leave its row in the wrong episode.
            raise
        return False
    except ValueError:  # It is pickled, or no array.
        return False
    if not isinstance(column, RowReader) or column.shape not in ((rows,), (rows, 1)):
        return False
    kind = column.read(0, 1).dtype.kind
    return kind in NUMBER_KINDS or (is_label and kind in _TEXT_KINDS)


def _read_hint(file: ColumnFile, name: str, rows: int, is_label: bool) -> np.ndarray:
    """Returns a column as [rows]. Labels that are text get a number each."""
    values = file[name]
    if is_label and isinstance(values, np.ndarray) and values.dtype.kind in _TEXT_KINDS:
        _, numbers = np.unique(values, return_inverse=True)
        values = numbers.reshape(values.shape)
    return _columns.as_scalars(name, values, rows)


def _flag_of_zeros(role: str, name: str, values: np.ndarray) -> Flags:
    """Returns the flag that is set where a column is 0, unless its values show it to be no flag."""
    is_zero = values == 0
    others = values[~is_zero]
    if table_roles.normalize(name).startswith("discount"):
        are_one_discount = (others == others[:1]).all() and (others <= 1).all()
        return {"zero_discount": is_zero} if is_zero.any() and are_one_discount else {}
    if not (others == 1).all():
        return {}
    return {"zero_mask" if role == "continues" else "invalid": is_zero}
