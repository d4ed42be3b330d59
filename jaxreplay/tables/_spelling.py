"""How programs and spreadsheets spell a number. The patterns are in PyArrow's syntax, RE2."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxreplay.tables._column import to_numpy

DECIMAL_MARKS = (".", ",")
# For each decimal mark, these are the marks for thousands, and a number without its sign.
_THOUSANDS = {".": "[, \xa0\u202f'\u2019]", ",": "[. \xa0\u202f'\u2019]"}
_UNSIGNED = {
    mark: rf"(([1-9]\d?\d?({thousands}\d\d\d)+|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?"
    for mark, thousands in _THOUSANDS.items()
}
_REPLACEMENTS = {
    "\N{MINUS SIGN}": "-",
    r"np\.\w+\(([^()]*)\)": r"\1",  # NumPy 2 prints a scalar as np.float32(0.5).
    r"(?s)array\((\[.*?\])(,\s*dtype=\w+)?\)": r"\1",  # This is the `repr` of an array.
    r"(?i)\b(np\.)?(true_?|yes)\b": "1",
    r"(?i)\b(np\.)?(false_?|no)\b": "0",
}

# An amount is a number with whatever a spreadsheet shows around it, such as $982.09, (1.50), USD 5,
# 12%, 3 kg or 9-. Its digits may be grouped as in India, or be of full width.
_BEFORE = r"[-+\x{2212}('~<>\s]*(\pL{0,3}\p{Sc}|[A-Z]{3}\s|kr\.?|Rs\.?)?[-+\x{2212}(\s\p{Zs}]*"
_DIGITS = rf"(?i:{_UNSIGNED['.']}|{_UNSIGNED[',']}|\d\d?(,\d\d)+,\d\d\d(\.\d+)?)"
_AFTER = r"[\s\p{Zs}]*([%‰°\p{Sc}\pL][%\p{Sc}\pL/²³.]*)?[-)]?"
_AMOUNT = rf"^{_BEFORE}{_DIGITS}{_AFTER}$".replace(r"\d", r"[0-9\x{ff10}-\x{ff19}]")


def normalize(text: pa.Array) -> pa.Array:
    """Returns the text with flags as 0 and 1, and with plain minus signs and scalars."""
    if pc.any(pc.match_substring_regex(text, "|".join(_REPLACEMENTS))).as_py():
        for pattern, replacement in _REPLACEMENTS.items():
            text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def is_number(text: pa.Array, mark: str) -> np.ndarray:
    """Returns whether each normalized cell is empty, or a number with this decimal mark."""
    pattern = rf"(?i)^[-+]?({_UNSIGNED[mark]}|nan|inf|infinity)$"
    return to_numpy(pc.match_substring_regex(text, pattern).fill_null(True))


def is_amount(text: pa.Array) -> np.ndarray:
    """Returns whether each cell has the digits of one number, perhaps with a currency or a unit."""
    return to_numpy(pc.match_substring_regex(text, _AMOUNT))


def to_floats(text: pa.Array, mark: str) -> np.ndarray:
    """Returns the values of cells for which `is_number` holds, with NaN for an empty one."""
    text = pc.replace_substring_regex(text, _THOUSANDS[mark], "")
    text = pc.utf8_ltrim(text, "+")
    text = pc.replace_substring(text, ",", ".")
    return to_numpy(text.cast(pa.float64()))
