"""Parses the text of a compiled XLA program."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(, .*)?$")
# As in "f32[8,128]{1,0:T(8,128)S(1)}": the element, the axes, and a layout with the memory space.
_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?:\{[^}]*?(?:S\((\d+)\)[^}]*)?\})?")
_NAME = re.compile(r"%([\w.-]+)")


class UnreadableError(RuntimeError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The compiled program cannot be read, so nothing was checked: {problem}.")


class Shape(NamedTuple):
    element: str  # such as "f32"
    size: int
    space: str  # the memory that it lies in; "" for the device's main memory

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.element)  # A "pred" has none, and takes a byte.
        return self.size * (int(bits[0]) if bits else 8) // 8


class Instruction(NamedTuple):
    root: bool
    name: str
    shape: str
    opcode: str
    arguments: str  # operands, or a parameter's number
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each array in the instruction's result."""
        shapes = []
        for element, axes, space in _SHAPE.findall(self.shape):
            size = math.prod(int(axis) for axis in re.findall(r"\d+", axes))
            shapes.append(Shape(element, size, space))
        return shapes

    @property
    def aliased_operands(self) -> int:
        """How many of a custom call's operands it updates in place."""
        return len(re.findall(r"\{\d*\}: \(\d+, \{\}\)", self.attributes))

    def attribute(self, pattern: str) -> str | None:
        """Returns what the pattern's group matches in the attributes, if anything."""
        found = re.search(pattern, self.attributes)
        return found and found[1]


class Program:
    """The instructions of each computation of a program, by the computation's name."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        entry = None
        current = None  # The instructions of the computation that is being read.
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            if current is None:
                if start := _COMPUTATION.match(line):
                    current = self.computations.setdefault(start[2], [])
                    if start[1]:
                        entry = start[2]
            elif line.startswith("}"):
                current = None
            elif parts := _INSTRUCTION.match(line):
                root, *rest = parts.groups("")
                current.append(Instruction(bool(root), *rest))
            elif line.strip():
                raise UnreadableError(f"{line.strip()[:100]!r} is no instruction")
        if entry is None or current is not None:
            raise UnreadableError("it has no whole entry computation")
        self.entry = entry
        self._header = text.partition("\n")[0]

    @property
    def aliased_bytes(self) -> int:
        """The size of the parameters whose memory a result takes over, without padding."""
        aliased = re.findall(r"\((\d+), \{\}, \w+-alias\)", self._header)
        parameters = [step for step in self.computations[self.entry] if step.opcode == "parameter"]
        return sum(step.shapes[0].nbytes for step in parameters if step.arguments in aliased)

    def called(self, step: Instruction) -> list[str]:
        """Returns the computations that an instruction runs, such as a loop's body or branches."""
        return [name for name in _NAME.findall(step.attributes) if name in self.computations]
