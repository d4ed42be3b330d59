"""Compiles steps for a chip that is not there, and reads figures from the compiler's program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._backend import targets
from jaxreplay._backend.copies import find_copies
from jaxreplay._backend.hlo import Instruction, Program

_NO_KERNEL = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier"}
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


class Step(NamedTuple):
    """A function `fn(state, inputs) -> (state, outputs)`, with the shapes of its arguments."""

    fn: Callable[[Any, Any], Any]
    state: Any
    inputs: Any

    def scanned(self) -> "Step":
        return Step(lambda *args: jax.lax.scan(self.fn, *args), self.state, stack(self.inputs, 4))

    def looped(self) -> "Step":
        """Returns a scan that writes each step's outputs over the last one's, as in `cycle.py`."""

        def loop(carry: Any, inputs: Any) -> Any:
            return jax.lax.scan(lambda carry, x: (self.fn(carry[0], x), None), carry, inputs)

        return Step(loop, jax.eval_shape(self.fn, self.state, self.inputs), stack(self.inputs, 4))

    def mapped(self, n: int) -> "Step":
        return Step(jax.vmap(self.fn), stack(self.state, n), stack(self.inputs, n))

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.state))


class Compiled:
    def __init__(self, step: Step, target: str | None) -> None:
        """Compiles the step for `target`, or without one, for its arguments' own shardings."""
        arguments = step.state, step.inputs
        if target:
            arguments = placed(
                arguments, jax.sharding.make_single_device_sharding(targets.devices(target)[0])
            )
        compiled = jax.jit(step.fn, donate_argnums=0, keep_unused=True).lower(*arguments).compile()
        memory = compiled.memory_analysis()
        self.step = step
        self.held = memory.alias_size_in_bytes
        self.temporary = memory.temp_size_in_bytes
        self.program = Program(compiled.as_text())

    def copies(self, min_size: int) -> int:
        """Returns how many of the state's arrays of at least `min_size` elements are copied."""
        leaves = jax.tree.leaves(self.step.state)
        watched = {i: str(i) for i, leaf in enumerate(leaves) if leaf.size >= min_size}
        assert watched
        return len(find_copies(self.program, watched))

    @property
    def launches(self) -> int:
        return self._in_loop(lambda step: step.opcode not in _NO_KERNEL)

    @property
    def collectives(self) -> int:
        return self._in_loop(lambda step: step.opcode.removesuffix("-start") in _COLLECTIVES)

    def _in_loop(self, counts: Callable[[Instruction], bool]) -> int:
        """Returns how many instructions in one turn of the scan satisfy `counts`.

        An inner loop whose length depends on the data counts once.
        """

        def within(computation: str) -> int:
            return sum(map(cost, self.program.computations[computation]))

        def cost(step: Instruction) -> int:
            called = self.program.called(step)
            if step.opcode == "while":
                turns = int(step.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
                return turns * within(step.attribute(r"body=%([\w.-]+)"))
            if step.opcode in ("call", "conditional") or (called and not counts(step)):
                return max(map(within, called))
            return counts(step)

        (loop,) = (s for s in self.program.computations[self.program.entry] if s.opcode == "while")
        return within(loop.attribute(r"body=%([\w.-]+)"))


def stack(specs: Any, n: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), specs)


def placed(specs: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), specs)


def tpu_mesh() -> jax.sharding.Mesh:
    """Returns a mesh over the 16 chips of a v5e slice."""
    return jax.sharding.Mesh(np.array(targets.devices("tpu-v5e", "4x4")), ("data",))
