"""The migration of model files that earlier releases wrote."""

import numpy as np

from jaxreplay import tables
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents.recommend._network import HostWeights

# An epoch time in each of these ranges was taken to count units of so many microseconds.
_EPOCH_UNITS = [(0, 10**11, 10**6), (10**11, 10**14, 1000), (10**14, 10**17, 1)]


def migrated_model(
    header: JsonObject, arrays: HostWeights, shapes: dict[str, tuple[int, ...]]
) -> tuple[JsonObject, HostWeights]:
    """Returns a file's header and arrays in today's format. `shapes` are those of a network."""
    if header["version"] == 1:
        # Its one network gives the whole value, as today's does with no priors and a trust of 1.
        zeros = ("item_priors", "item_shares", "reward_centre")
        arrays = arrays | {f"params/{name}": np.zeros(shapes[name]) for name in zeros}
        arrays["params/trust"] = np.ones(1)
        arrays |= {f"trial/{name}": arrays[f"params/{name}"] for name in shapes}
    if not header.get("compact_times"):
        header = header | {"trained_until": _time_meant(int(header["trained_until"]))}
    return header, arrays


def _time_meant(micros: int) -> int:
    """Returns the time that was meant, if a date such as 2024013114 was stored as an epoch time."""
    import pyarrow  # It is imported late, since only such a file needs it.

    for least, limit, unit in _EPOCH_UNITS:
        number, rest = divmod(micros, unit)
        if rest == 0 and least <= number < limit:
            column = tables.Column("trained_until", pyarrow.array([number]), str)
            [time] = tables.read_times(column, tables.NumberReader()).tolist()
            if time != micros:
                return time
    return micros
