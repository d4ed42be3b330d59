"""Parses the text of a compiled XLA program."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(, .*)?$")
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
        """The arrays in its result."""
        return [
            Shape(element, math.prod(map(int, re.findall(r"\d+", sizes))), space)
            for element, sizes, space in re.findall(
                r"(\w+)\[([\d,]*)\](?:\{[^}]*?(?:S\((\d+)\)[^}]*)?\})?", self.shape
            )
        ]

    @property
    def aliased_operands(self) -> int:
        """How many of a custom call's operands it updates in place."""
        return len(re.findall(r"\{\d*\}: \(\d+, \{\}\)", self.attributes))

    def attribute(self, pattern: str) -> str | None:
        """What the pattern's group matches in the attributes."""
        found = re.search(pattern, self.attributes)
        return found and found[1]


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        entry, current = None, None
        for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
            if current is None:
                if start := _COMPUTATION.match(line):
                    current = self.computations.setdefault(start[2], [])
                    entry = start[2] if start[1] else entry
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
        """The computations that an instruction runs: a loop's condition and body, or branches."""
        return [name for name in _NAME.findall(step.attributes) if name in self.computations]
