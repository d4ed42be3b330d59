"""The progress bar that all readers and writers show."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(items: Iterable[object] | None, unit: str, total: int | None = None) -> "tqdm":
    """Returns a bar that shows after two seconds. Without `items`, call its `update`."""
    from tqdm import tqdm

    return tqdm(items, total=total, unit=f" {unit}", delay=2, leave=False, mininterval=0.5)
