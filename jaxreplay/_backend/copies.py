"""Follows arguments through a compiled program, to see which are copied."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxreplay._backend.hlo import Instruction, Program, Shape, UnreadableError
from jaxreplay._backend.library import PREFIX

# What an instruction holds: None, a `Watched` array, or a dict from tuple index to either.
Value = Any

_PASSES_ON = {"bitcast", "opt-barrier", "add-dependency", "copy-done", "slice-done", "async-done"}
_WRITES_PART = {"scatter", "dynamic-update-slice"}
_READS_PART = {"gather", "dynamic-slice", "reduce", "dot"}


class Watched(NamedTuple):
    name: str
    shape: Shape
    derived: str | None = None  # the operation that made this from the array, if it is not that


def find_copies(program: Program, names: dict[int, str]) -> dict[str, str]:
    """Which of the named parameters are copied, laid out anew or rewritten whole, and by what."""
    arguments = {
        number: Watched(names[number], step.shapes[0])
        for step in program.computations[program.entry]
        if step.opcode == "parameter" and (number := int(step.arguments)) in names
    }
    if missing := names.keys() - arguments.keys():
        raise UnreadableError(f"it has no parameter for {names[min(missing)]}")
    tracker = _Tracker(program)
    returned = [array.name for array in _watched([tracker.run(program.entry, arguments)])]
    twice = {name: "being returned twice" for name in returned if returned.count(name) > 1}
    return twice | tracker.copies


class _Tracker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.copies: dict[str, str] = {}

    def run(self, computation: str, arguments: dict[int, Value], fused: bool = False) -> Value:
        values: dict[str, Value] = {}
        result = None
        for step in self.program.computations[computation]:
            inputs = [values.get(name) for name in step.operands]
            if step.opcode == "parameter":
                value = arguments.get(int(step.arguments))
            else:
                value = self._step(step, inputs, fused) if any(_watched(inputs)) else None
            values[step.name] = value if fused else self._materialize(value, step)
            if step.root:
                result = values[step.name]
        return result

    def _step(self, step: Instruction, inputs: list[Value], fused: bool) -> Value:
        called = self.program.called(step)
        if step.opcode == "tuple":
            return dict(enumerate(inputs))
        if step.opcode == "get-tuple-element":
            index = int(step.attribute(r"index=(\d+)") or 0)
            return inputs[0].get(index) if isinstance(inputs[0], dict) else inputs[0]
        if step.opcode in _PASSES_ON or _is_prefetch(step):
            return inputs[0]
        if step.opcode in _WRITES_PART and inputs[0]:
            return inputs[0]
        if step.opcode in _READS_PART:
            return None
        if step.attribute(rf'custom_call_target="({PREFIX})'):
            # A kernel reads parts of its operands, and those that it updates are its first results.
            updated = dict(enumerate(inputs[: step.aliased_operands]))
            return updated if step.shape.startswith("(") else updated.get(0)
        if step.opcode in ("fusion", "call", "async-start"):
            return self.run(called[0], dict(enumerate(inputs)), fused or step.opcode == "fusion")
        if step.opcode == "while":
            for computation in called:
                self.run(computation, {0: inputs[0]}, fused)
            return inputs[0]
        if step.opcode == "conditional":
            pairs = zip(called, inputs[1:], strict=True)
            results = [self.run(branch, {0: value}, fused) for branch, value in pairs]
            return max(results, key=lambda result: len(list(_watched([result]))))
        for array in _watched(inputs):
            if array.shape.element == step.shapes[0].element:
                source = step.attribute(r'op_name="([^"]*)"')
                return array._replace(derived=step.opcode + (f" ({source})" if source else ""))
        return None

    def _materialize(self, value: Value, step: Instruction) -> Value:
        """Outside a fusion, a derived array takes memory. If it is as large, it is a copy."""
        if isinstance(value, dict):
            return {index: self._materialize(element, step) for index, element in value.items()}
        if value is None or value.derived is None:
            return value
        if value.shape[:2] not in [shape[:2] for shape in step.shapes]:
            return None
        self.copies.setdefault(value.name, value.derived)
        return value._replace(derived=None)


def _is_prefetch(step: Instruction) -> bool:
    """A TPU moves arrays that fit into its fast memory and back, whole or in slices, as a cache."""
    if step.opcode in ("copy-start", "slice-start"):
        return len({shape.space for shape in step.shapes[:2]}) == 2
    return step.attribute(r'custom_call_target="(\w+)"') == "ConcatBitcast"


def _watched(values: Any) -> Iterator[Watched]:
    for value in values:
        if isinstance(value, dict):
            yield from _watched(value.values())
        elif value is not None:
            yield value
