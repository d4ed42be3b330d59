"""The one progress bar."""

from collections.abc import Iterable
from typing import Any


def progress(items: Iterable[Any] | None, unit: str, total: int | None = None) -> Any:
    """A bar that shows after two seconds."""
    from tqdm import tqdm

    return tqdm(items, total=total, unit=f" {unit}", delay=2, leave=False, mininterval=0.5)
