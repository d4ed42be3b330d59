"""What training leaves behind, and its file, whose format is described in docs/recommender.md."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay import tables
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import as_damaged, read_archive, write_archive
from jaxreplay_agents.recommend._agent import shapes
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._vocabulary import Vocabulary

MODEL_FORMAT = "jaxreplay-recommender"
_VERSION = 2


class Model(NamedTuple):
    columns: Columns
    vocabulary: Vocabulary
    scale: float  # The unit of rewards: their deviation in the first log.
    trained_until: int  # The latest time that it has seen.
    params: dict[str, np.ndarray]
    trial: dict[str, np.ndarray]  # A second network, which never trains on validation rows.
    popularity: np.ndarray  # [items + 1]: smoothed mean rewards, and last that of all rows.


def save_model(path: Path, settings: dict[str, Any], losses: list[float], model: Model) -> None:
    header = {
        "format": MODEL_FORMAT,
        "version": _VERSION,
        "settings": settings,
        "losses": losses,
        "columns": dataclasses.asdict(model.columns),
        "vocabulary": model.vocabulary._asdict(),
        "scale": model.scale,
        "trained_until": model.trained_until,
        "compact_times": True,
    }
    networks = {"params": model.params, "trial": model.trial}
    arrays = {f"{key}/{name}": each[name] for key, each in networks.items() for name in each}
    write_archive(path, header, arrays | {"popularity": model.popularity})


def load_model(path: Path) -> tuple[dict[str, Any], list[float], Model]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the one that the model was saved to.")
    header, arrays = read_archive(path, MODEL_FORMAT)
    if header.get("version") not in (1, _VERSION):
        raise InputError(
            f"{path} is in format {header.get('version')!r}, but this release reads formats "
            f"1 to {_VERSION}. Upgrade jaxreplay."
        )
    with as_damaged(path):
        settings, vocabulary = header["settings"], Vocabulary(**header["vocabulary"])
        sizes = (settings[name] for name in ("max_history", "embedding_size", "hidden_size"))
        wanted = shapes(vocabulary, *sizes)
        if header["version"] == 1:  # Its network gives the whole value.
            added = ("item_priors", "item_shares", "reward_centre")
            arrays |= {f"params/{name}": np.zeros(wanted[name]) for name in added}
            arrays["params/trust"] = np.ones(1)
            arrays |= {f"trial/{name}": arrays[f"params/{name}"] for name in wanted}
        params, trial = (
            {name: arrays[f"{key}/{name}"].astype(np.float32) for name in wanted}
            for key in ("params", "trial")
        )
        popularity = arrays["popularity"].reshape(len(vocabulary.items) + 1)
        if any(each[name].shape != wanted[name] for each in (params, trial) for name in wanted):
            raise ValueError(f"Expected the shapes {wanted}.")
        scale, until = float(header["scale"]), int(header["trained_until"])
        until = until if header.get("compact_times") else _corrected(until)
        columns = Columns(**header["columns"])
        model = Model(columns, vocabulary, scale, until, params, trial, popularity)
        return settings, list(header["losses"]), model


def _corrected(micros: int) -> int:
    """Returns the time meant, if a date such as 2024013114 was stored as an epoch time."""
    import pyarrow

    for unit, least, limit in [(10**6, 0, 10**11), (1000, 10**11, 10**14), (1, 10**14, 10**17)]:
        number, rest = divmod(micros, unit)
        if not rest and least <= number < limit:
            column = tables.Column("trained_until", pyarrow.array([number]), str)
            [time] = tables.read_times(column, tables.NumberReader()).tolist()
            if time != micros:
                return time
    return micros
