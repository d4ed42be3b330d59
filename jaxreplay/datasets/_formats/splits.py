"""`split=`: which of a data set's own splits is read."""

from collections.abc import Sequence

from jaxreplay.datasets._fields import listed
from jaxreplay.datasets._reading import Reading

ALL = "all"


def choose(names: Sequence[str], reading: Reading) -> str:
    """Returns one of the names, or `ALL`. A data set that has no splits is read whole."""
    if reading.split is not None:
        if reading.split not in (ALL, *names):
            raise ValueError(
                f"it has no split {reading.split!r}. It has {listed(names) or 'none'}."
            )
        return reading.split
    if "train" in names:
        return "train"
    if len(names) > 1:
        raise ValueError(
            f"it has no split train, but {len(names):,} others: {listed(names)}. "
            f"Pick one with split, or read them all with split={ALL!r}."
        )
    return names[0] if names else ALL
