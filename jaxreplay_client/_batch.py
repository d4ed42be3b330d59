"""A sample as a client gets it."""

import dataclasses
from typing import Any

import numpy as np

from jaxreplay_client._messages import Message, nested

# An id is the buffer's own, and the mark of the server's start.
ID = np.dtype([("slot", np.int32), ("high", np.uint32), ("low", np.uint32), ("start", np.int64)])
ID_PARTS = "slot", "high", "low", "start"


@dataclasses.dataclass(frozen=True)
class Batch:
    """A `jaxreplay.Batch` in NumPy.

    Attributes:
        data: Nested dicts with the fields of the item or the view's record, each [n, ...].
        valid: bool[n]. An invalid row is all zeros.
        ids: [n], an opaque array for `update_priorities`. Index or concatenate it as any other.
        probability: float32[n], the sampling probability.
        priority: float32[n].
        version: int32[n], the item's policy version.
        source: int32[n] for a `Mixed`, and otherwise None.
    """

    data: Any
    valid: np.ndarray
    ids: np.ndarray
    probability: np.ndarray
    priority: np.ndarray
    version: np.ndarray
    source: np.ndarray | None
    _bias: np.ndarray  # The probabilities that importance weights correct for.

    def importance_weights(self, beta: float) -> np.ndarray:
        """Returns float32[n]: `probability ** -beta` over its maximum, and 0 on invalid rows."""
        bias = np.maximum(self._bias, np.finfo(np.float32).tiny, dtype=np.float64)
        rarest = np.min(bias, axis=-1, keepdims=True, where=self.valid, initial=np.inf)
        return np.where(self.valid, (rarest / bias) ** beta, 0).astype(np.float32)


def batch_in(message: Message) -> Batch:
    fields = nested(message.arrays)
    ids = np.empty(fields["valid"].shape, ID)
    for name in ID_PARTS:
        ids[name] = fields["ids"][name]
    fields["ids"] = ids
    fields.setdefault("data", {})
    fields.setdefault("source", None)
    return Batch(**fields)
