"""Which rows of a storage are in use. The others may hold the bytes of items that have left.

A checkpoint has zeros in their place, and loading does not touch them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreplay.saving._metadata import Metadata

# Returns a saved array of a name, or a part of it. All lead with the same axes of a stack.
Fetch = Callable[[str], np.ndarray]


def used_rows(role: str, settings: Metadata, fetch: Fetch) -> np.ndarray:
    """Returns bool[..., rows] for the storage of a role. The spare last row is not in use."""
    used: Any
    if role == "open":
        used = _open_rows(fetch("open_size"), fetch("open_half"), settings["group_size"])
    else:
        used = fetch("serial").any(axis=-1)
    if role == "obs":
        used = _observations(used, fetch("obs_row"), settings["num_envs"])
    spare = np.zeros((*used.shape[:-1], 1), bool)
    return np.concatenate([used, spare], axis=-1)


def zero_unused(rows: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Returns the rows with zeros where they are not `used`. It copies them only if it must."""
    if used.all():
        return rows
    rows = rows.copy()
    rows[~used] = 0
    return rows


def _observations(is_step: np.ndarray, obs_row: np.ndarray, num_envs: int) -> np.ndarray:
    """Returns the rows that hold a stored step's observation, or the next one."""
    length = is_step.shape[-1] // num_envs
    stack: list[Any]
    *stack, slot = np.nonzero(is_step)
    ring_start = slot - slot % length
    ring_index = obs_row[is_step]
    used = np.zeros_like(is_step)
    used[(*stack, ring_start + ring_index)] = True
    used[(*stack, ring_start + (ring_index + 1) % length)] = True
    return used


def _open_rows(size: np.ndarray, half: np.ndarray, group_size: int) -> np.ndarray:
    """Returns the rows of the unfinished groups. Each lies in one half of its bin."""
    size_by_half = np.stack([size * ~half, size * half], axis=-1)
    used = np.arange(group_size) < size_by_half[..., None]
    return used.reshape(*size.shape[:-1], -1)
