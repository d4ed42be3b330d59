"""Follows arrays through the text of a compiled XLA program, to see which are copied."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# What an instruction holds: None, a `Watched` array, or a dict from tuple index to either.
Value = Any

_LINE = re.compile(r"\s*(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(, .*)?$")
_PASSES_ON = {"bitcast", "opt-barrier", "add-dependency"}
_WRITES_PART = {"scatter", "dynamic-update-slice"}


class Instruction(NamedTuple):
    root: bool
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str


class Watched(NamedTuple):
    name: str
    extent: tuple[str, int]  # element type and number of elements
    derived: str | None = (
        None  # the operation that made this from it, if it is not the array itself
    )


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        self.copies: dict[str, str] = {}  # The first operation that copies each watched array.
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            if start := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
                current = self.computations.setdefault(start[2], [])
                if start[1]:
                    self.entry = start[2]
            elif parts := _LINE.match(line):
                root, *rest = parts.groups("")
                current.append(Instruction(bool(root), *rest))

    def find_copies(self, names: dict[int, str]) -> dict[str, str]:
        """Which of the named parameters are copied or rewritten whole, and by what."""
        arguments = {
            int(step.operands): Watched(names[int(step.operands)], _extents(step.shape)[0])
            for step in self.computations[self.entry]
            if step.opcode == "parameter" and int(step.operands) in names
        }
        self._run(self.entry, arguments, fused=False)
        return self.copies

    def _run(self, computation: str, arguments: dict[int, Value], fused: bool) -> Value:
        values: dict[str, Value] = {}
        result = None
        for step in self.computations[computation]:
            inputs = [values.get(name) for name in re.findall(r"%([\w.-]+)", step.operands)]
            if step.opcode == "parameter":
                value = arguments.get(int(step.operands))
            else:
                value = self._step(step, inputs, fused) if any(_watched(inputs)) else None
            values[step.name] = value if fused else self._materialize(value, step.shape)
            if step.root:
                result = values[step.name]
        return result

    def _step(self, step: Instruction, inputs: list[Value], fused: bool) -> Value:
        called = [n for n in re.findall(r"%([\w.-]+)", step.attributes) if n in self.computations]
        if step.opcode == "tuple":
            return dict(enumerate(inputs))
        if step.opcode == "get-tuple-element":
            return inputs[0].get(int(re.findall(r"index=(\d+)", step.attributes)[0]))
        if step.opcode in _PASSES_ON:
            return inputs[0]
        if step.opcode in _WRITES_PART and inputs[0]:
            return inputs[0]
        if step.opcode in ("fusion", "call"):
            return self._run(called[0], dict(enumerate(inputs)), fused or step.opcode == "fusion")
        if step.opcode == "while":
            for computation in called:
                self._run(computation, {0: inputs[0]}, fused)
            return inputs[0]
        if step.opcode == "conditional":
            pairs = zip(called, inputs[1:], strict=True)
            results = [self._run(branch, {0: value}, fused) for branch, value in pairs]
            return max(results, key=lambda result: len(list(_watched([result]))))
        for array in _watched(inputs):
            if array.extent[0] == _extents(step.shape)[0][0]:
                source = re.findall(r'op_name="([^"]*)"', step.attributes)
                how = step.opcode + "".join(f" ({name})" for name in source)
                return array._replace(derived=how)
        return None

    def _materialize(self, value: Value, shape: str) -> Value:
        """Outside a fusion, a derived array takes memory. If it is as large, it is a copy."""
        if isinstance(value, dict):
            return {index: self._materialize(element, shape) for index, element in value.items()}
        if value is None or value.derived is None:
            return value
        if value.extent not in _extents(shape):
            return None
        self.copies.setdefault(value.name, value.derived)
        return value._replace(derived=None)


def _watched(values: Any) -> Iterator[Watched]:
    for value in values:
        if isinstance(value, dict):
            yield from _watched(value.values())
        elif value is not None:
            yield value


def _extents(shape: str) -> list[tuple[str, int]]:
    return [
        (element, math.prod(map(int, re.findall(r"\d+", dimensions))))
        for element, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", shape)
    ]
