"""Arithmetic on counts."""

INT32_MAX = 2**31 - 1


def ceil_div(dividend: int, divisor: int) -> int:
    """Returns the quotient, rounded up."""
    return -(-dividend // divisor)
