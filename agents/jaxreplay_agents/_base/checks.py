"""Checks of the arguments that users give."""


def require_at_least(least: int, **sizes: float) -> None:
    """Raises a `ValueError` that names the first keyword argument below `least`."""
    for name, size in sizes.items():
        if size < least:
            raise ValueError(f"{name} is {size}, but it must be at least {least}.")
