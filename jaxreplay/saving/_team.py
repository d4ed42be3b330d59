"""The processes that hold a state between them, and so save or load it together."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree


class Team(NamedTuple):
    rank: int = 0
    size: int = 1

    @staticmethod
    def is_shared(array: Any) -> bool:
        sharding = getattr(array, "sharding", None)
        return sharding is not None and not sharding.is_fully_addressable

    @classmethod
    def of_all(cls) -> "Team":
        return cls(jax.process_index(), jax.process_count())

    @classmethod
    def holding(cls, arrays: PyTree) -> "Team":
        """All processes if any array spans them, and else this one alone."""
        return cls.of_all() if any(map(cls.is_shared, jax.tree.leaves(arrays))) else cls()

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """What `work` returns in every process, which must be JSON. If one fails, all raise."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            _gather({"error": repr(error)})  # Or the others would wait forever.
            raise
        outcomes = _gather({"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise RuntimeError(f"Process {rank} failed with {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        """What `work` returns in the first process, while the others wait."""
        return self.each(lambda: None if self.rank else work())[0]


def _gather(value: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in process_allgather(padded)]
