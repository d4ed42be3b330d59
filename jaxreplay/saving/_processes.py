"""The processes that hold a state between them, and so save or load it together."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxreplay._common.pytrees import PyTree

T = TypeVar("T")


class ProcessGroup(NamedTuple):
    """This process's number in a group, and the group's size. By default it is alone."""

    rank: int = 0
    size: int = 1

    @staticmethod
    def spans_processes(array: object) -> bool:
        sharding = getattr(array, "sharding", None)
        return sharding is not None and not sharding.is_fully_addressable

    @classmethod
    def of_all(cls) -> "ProcessGroup":
        return cls(jax.process_index(), jax.process_count())

    @classmethod
    def holding(cls, arrays: PyTree) -> "ProcessGroup":
        """Returns all processes if any array spans them, and otherwise this one alone."""
        return cls.of_all() if any(map(cls.spans_processes, jax.tree.leaves(arrays))) else cls()

    def run_on_each(self, work: Callable[[], T]) -> list[T]:
        """Returns every process's result of `work`, which must be JSON. If one fails, all raise."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            _gather({"error": repr(error)})  # Otherwise the others would wait forever.
            raise
        outcomes = _gather({"result": result})
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise RuntimeError(f"Process {rank} failed with {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    def run_on_first(self, work: Callable[[], Any]) -> Any:
        """Returns the first process's result of `work`, while the others wait for it."""
        return self.run_on_each(lambda: work() if self.rank == 0 else None)[0]


def _gather(value: object) -> list[Any]:
    """Returns the JSON value of every process."""
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)
    return [json.loads(row.tobytes()) for row in process_allgather(padded)]
