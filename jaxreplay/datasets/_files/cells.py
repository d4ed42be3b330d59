"""The numbers in a CSV file's cells, as programs and spreadsheets write them."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # A thousand and more, or a fraction?
# Thousands that cannot be taken for anything else: 1,234.5 and 1 234,5.
_THOUSANDS = re.compile(
    r"[-+]?\d{1,3}(?:(,)\d{3}(?:,\d{3})*\.\d+|(?:([\xa0\u202f])\d{3})+(?:[.,]\d+)?)"
)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


class Cells:
    """Parses one file's columns, block after block."""

    def __init__(self, delimiter: str) -> None:
        self._comma_is_decimal = delimiter == ";"
        self._has_point = False
        self._first_comma: str | None = None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def numbers(self, name: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
        """float64[rows], or more axes for cells that hold lists."""
        self._has_point = self._has_point or "." in "".join(cells)
        if not self._shapes.get(name):
            with contextlib.suppress(ValueError):
                column = np.array(cells, np.float64)
                self._shapes[name] = ()
                return column
        rows = []
        for cell, line in zip(cells, lines, strict=True):
            text = _NUMPY_SCALAR.sub(r"\1", cell.strip().replace("\N{MINUS SIGN}", "-"))
            # Without a comma, round brackets may be a spreadsheet's way to write a negative.
            is_list = text.startswith("[") or (text.startswith("(") and ", " in f"{text[:-1]} ")
            try:
                row = _list(text) if is_list else self._one(text, name, line)
            except ValueError:
                fault = f"is {cell[:60]!r}, which is not a number" if text else "is empty"
                raise ValueError(f"line {line}: {name} {fault}.") from None
            shape = () if isinstance(row, float) else row.shape
            if shape != (usual := self._shapes.setdefault(name, shape)):
                raise ValueError(f"line {line}: {name} has shape {shape}, but before it {usual}.")
            rows.append(row)
        return np.array(rows, np.float64)

    def finish(self) -> None:
        """Raises if the whole file has left in doubt what its commas mean."""
        if self._first_comma and (self._has_point or not self._comma_is_decimal):
            raise ValueError(
                f"{self._first_comma}, where the comma could mark thousands or decimals. "
                "Save the file with one decimal mark, and none for thousands."
            )

    def _one(self, text: str, name: str, line: int) -> float:
        if grouped := _THOUSANDS.fullmatch(text):
            text = text.replace(grouped[1] or grouped[2], "")
        if "," not in text:
            return _number(text)
        number = float(text.replace(",", "."))
        self._first_comma = self._first_comma or f"line {line}: {name} is {text!r}"
        self._comma_is_decimal = self._comma_is_decimal or not _GROUPED.fullmatch(text)
        return number


def _number(text: str) -> float:
    word = _WORDS.get(text.lower())
    return float(text) if word is None else word


def _list(text: str) -> np.ndarray:
    """A list as Python or NumPy prints it, with commas or without."""
    levels: list[list] = [[]]
    for token in re.findall(r"[][()]|[^][(),\s]+", text):
        if token in "[(":
            levels.append([])
        elif token not in "])":
            levels[-1].append(_number(token))
        elif len(levels) > 1:
            levels[-2].append(levels.pop())
        else:
            raise ValueError
    ((whole,),) = levels
    return np.array(whole, np.float64)
