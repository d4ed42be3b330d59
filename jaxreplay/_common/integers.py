"""Arithmetic on counts."""

from typing import TypeVar

from jax import Array

IntOrArray = TypeVar("IntOrArray", int, Array)


def ceil_div(dividend: IntOrArray, divisor: int) -> IntOrArray:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)
