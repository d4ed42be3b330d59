"""Follows arguments through a compiled program, to see which are copied."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxreplay._backend.hlo import Instruction, Program, Shape, UnreadableError
from jaxreplay._backend.library import PREFIX

# What an instruction holds: None, a `Watched` array, or a dict from tuple index to either.
Value = Any

_PASSES_ON = {"bitcast", "opt-barrier", "add-dependency", "copy-done", "slice-done", "async-done"}
_WRITES_PART = {"scatter", "dynamic-update-slice"}
_READS_PART = {"gather", "dynamic-slice", "reduce", "dot"}


class Watched(NamedTuple):
    """A parameter that is being followed, or an array that was computed from it."""

    name: str
    shape: Shape
    derived: str | None = None  # The operation that computed it. None for the parameter itself.


def find_copies(program: Program, names: dict[int, str]) -> dict[str, str]:
    """Returns the named parameters that are copied, each with the operation that does it.

    To be laid out anew, or rewritten in full, counts as being copied.
    """
    arguments = {}
    for step in program.computations[program.entry]:
        if step.opcode == "parameter" and int(step.arguments) in names:
            number = int(step.arguments)
            arguments[number] = Watched(names[number], step.shapes[0])
    if missing := names.keys() - arguments.keys():
        raise UnreadableError(f"it has no parameter for {names[min(missing)]}")

    tracker = _Tracker(program)
    result = tracker.run(program.entry, arguments)
    returned = [array.name for array in _watched([result])]
    returned_twice = {name: "being returned twice" for name in returned if returned.count(name) > 1}
    return returned_twice | tracker.copies


class _Tracker:
    """Runs a program on watched arrays in place of numbers, and notes each copy of one."""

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
            elif any(_watched(inputs)):
                value = self._step(step, inputs, fused)
            else:
                value = None
            values[step.name] = value if fused else self._note_copies(value, step)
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

    def _note_copies(self, value: Value, step: Instruction) -> Value:
        """Notes a derived array outside a fusion as a copy, if it is as large as the original."""
        if isinstance(value, dict):
            return {index: self._note_copies(element, step) for index, element in value.items()}
        if value is None or value.derived is None:
            return value
        if value.shape[:2] not in [shape[:2] for shape in step.shapes]:
            return None
        self.copies.setdefault(value.name, value.derived)
        return value._replace(derived=None)


def _is_prefetch(step: Instruction) -> bool:
    """Returns whether a TPU is only moving an array to its fast memory or back, as a cache."""
    if step.opcode in ("copy-start", "slice-start"):
        return len({shape.space for shape in step.shapes[:2]}) == 2
    return step.attribute(r'custom_call_target="(\w+)"') == "ConcatBitcast"


def _watched(values: Iterable[Value]) -> Iterator[Watched]:
    for value in values:
        if isinstance(value, dict):
            yield from _watched(value.values())
        elif value is not None:
            yield value
