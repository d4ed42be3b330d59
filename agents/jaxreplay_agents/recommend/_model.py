"""What training leaves behind, and its file, whose format is described in docs/recommender.md."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import as_damaged, read_archive, write_archive
from jaxreplay_agents.recommend._agent import shapes
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._compact_times import corrected
from jaxreplay_agents.recommend._vocabulary import Vocabulary

MODEL_FORMAT = "jaxreplay-recommender"
_VERSION = 1


class Model(NamedTuple):
    columns: Columns
    vocabulary: Vocabulary
    scale: float  # The root mean square of the first log's rewards.
    trained_until: int  # The latest time that it has seen.
    params: dict[str, np.ndarray]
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
    arrays: dict[str, Any] = {f"params/{name}": array for name, array in model.params.items()}
    write_archive(path, header, arrays | {"popularity": model.popularity})


def load_model(path: Path) -> tuple[dict[str, Any], list[float], Model]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the one that the model was saved to.")
    header, arrays = read_archive(path, MODEL_FORMAT)
    if header.get("version") != _VERSION:
        raise InputError(
            f"{path} is in format {header.get('version')!r}, but this release reads format "
            f"{_VERSION}. Upgrade jaxreplay."
        )
    with as_damaged(path):
        settings, vocabulary = header["settings"], Vocabulary(**header["vocabulary"])
        sizes = (settings[name] for name in ("max_history", "embedding_size", "hidden_size"))
        wanted = shapes(vocabulary, *sizes)
        params = {name: arrays[f"params/{name}"].astype(np.float32) for name in wanted}
        popularity = arrays["popularity"].reshape(len(vocabulary.items) + 1)
        if {name: array.shape for name, array in params.items()} != wanted:
            raise ValueError(f"Expected the shapes {wanted}.")
        scale, until = float(header["scale"]), int(header["trained_until"])
        until = until if header.get("compact_times") else corrected(until)
        model = Model(Columns(**header["columns"]), vocabulary, scale, until, params, popularity)
        return settings, list(header["losses"]), model
