"""What training leaves behind, and its file, whose format is described in docs/formats.md."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import as_damaged, read_archive, write_archive
from jaxreplay_agents.recommend._columns import Columns
from jaxreplay_agents.recommend._network import HostWeights, Sizes, param_shapes
from jaxreplay_agents.recommend._old_models import migrated_model
from jaxreplay_agents.recommend._vocabulary import Vocabulary

MODEL_FORMAT = "jaxreplay-recommender"
_VERSION = 2


class Model(NamedTuple):
    """A trained recommender, apart from its settings.

    Attributes:
        columns: What its log was read with.
        vocabulary: The items and the features that it knows.
        scale: The unit of rewards, which is their deviation in the first log.
        trained_until: The latest time that it has seen.
        params: The network that recommends.
        trial: A second network, which never trains on validation rows.
        popularity: [items + 1]. Each item's smoothed mean reward, and last that of all rows.
    """

    columns: Columns
    vocabulary: Vocabulary
    scale: float
    trained_until: int
    params: HostWeights
    trial: HostWeights
    popularity: np.ndarray


def save_model(path: Path, settings: JsonObject, losses: list[float], model: Model) -> None:
    """Writes a model's file, which replaces any at `path` atomically."""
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
    arrays = {f"params/{name}": array for name, array in model.params.items()}
    arrays |= {f"trial/{name}": array for name, array in model.trial.items()}
    arrays["popularity"] = model.popularity
    write_archive(path, header, arrays)


def load_model(path: Path) -> tuple[JsonObject, list[float], Model]:
    """Returns the settings, the losses and the model in a file of any format so far."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass the one that the model was saved to.")
    header, arrays = read_archive(path, MODEL_FORMAT)
    if header.get("version") not in (1, _VERSION):
        raise InputError(
            f"{path} is in format {header.get('version')!r}, but this release reads formats "
            f"1 to {_VERSION}. Upgrade jaxreplay."
        )
    with as_damaged(path):
        settings = header["settings"]
        vocabulary = Vocabulary(**header["vocabulary"])
        sizes = Sizes._make(settings[name] for name in Sizes._fields)
        shapes = param_shapes(vocabulary, sizes)
        header, arrays = migrated_model(header, arrays, shapes)
        model = Model(
            columns=Columns(**header["columns"]),
            vocabulary=vocabulary,
            scale=float(header["scale"]),
            trained_until=int(header["trained_until"]),
            params=_network(arrays, "params", shapes),
            trial=_network(arrays, "trial", shapes),
            popularity=arrays["popularity"].reshape(len(vocabulary.items) + 1),
        )
        return settings, list(header["losses"]), model


def _network(arrays: HostWeights, prefix: str, shapes: dict[str, tuple[int, ...]]) -> HostWeights:
    """Returns one of a file's two networks. Raises unless it has these shapes."""
    params = {name: arrays[f"{prefix}/{name}"].astype(np.float32) for name in shapes}
    if any(params[name].shape != shape for name, shape in shapes.items()):
        raise ValueError(f"Expected the shapes {shapes}.")
    return params
