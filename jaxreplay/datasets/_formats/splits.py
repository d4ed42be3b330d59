"""`split=`: which of a data set's own splits is read."""

from collections.abc import Sequence

from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._messages import format_names

ALL = "all"


def choose(names: Sequence[str], context: ReadContext) -> str:
    """Returns one of the names, or `ALL`. A data set that has no splits is read in full."""
    if context.split is not None:
        if context.split not in (ALL, *names):
            raise ValueError(
                f"it has no split {context.split!r}. It has {format_names(names) or 'none'}."
            )
        return context.split
    if "train" in names:
        return "train"
    if len(names) > 1:
        raise ValueError(
            f"it has no split train, but {len(names):,} others: {format_names(names)}. "
            f"Pick one with split, or read them all with split={ALL!r}."
        )
    return names[0] if names else ALL


def require_none_chosen(context: ReadContext) -> None:
    """Raises if the user has picked a split, for a format that has none."""
    if context.split not in (None, ALL):
        raise ValueError(
            f"split is {context.split!r}, but only RLDS and robomimic have splits. Leave it out."
        )
