import h5py
import numpy as np
import pytest


@pytest.fixture
def control_data(public_data):
    return public_data / "control"


@pytest.fixture
def write_log(tmp_path):
    """Writes a terminated and a truncated episode of three rows each. None leaves a column out."""

    def write(**changes):
        columns = {
            "observations": np.repeat(np.arange(6.0), 4).reshape(6, 4),
            "actions": [0, 1, 0, 1, 1, 0],
            "rewards": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
            "terminals": [0.0, 1.0, 1.0, 0.0, 0.0, 0.0],
            "episode_terminals": [0.0, 0.0, 1.0, 0.0, 0.0, 1.0],
        }
        path = tmp_path / "log.h5"
        with h5py.File(path, "w") as file:
            for name, column in (columns | changes).items():
                if column is not None:
                    file[name] = column
        return path

    return write


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
