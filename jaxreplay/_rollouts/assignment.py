"""Decides which rollouts share a row, from their sizes alone.

A row is a list of indices into `sizes`, and its *load* is the sum of their sizes. A rollout of size
0 is in no row.
"""

import bisect
import heapq

import numpy as np

Row = list[int]


def best_fit(sizes: list[int], length: int) -> list[Row]:
    """Returns few rows. The longest rollouts go first, each to the fullest row that has room."""
    rows: list[Row] = []
    room_and_row: list[tuple[int, int]] = []  # Each row's free tokens and its number, kept sorted.
    for i in _longest_first(sizes):
        tightest = bisect.bisect_left(room_and_row, (sizes[i], 0))
        if tightest < len(room_and_row):
            room, row = room_and_row.pop(tightest)
        else:
            room = length
            row = len(rows)
            rows.append([])
        rows[row].append(i)
        bisect.insort(room_and_row, (room - sizes[i], row))
    return rows


def balanced(sizes: list[int], length: int, num_rows: int) -> list[Row]:
    """Returns `num_rows` rows of similar loads. Raises if the rollouts need more.

    No row's load exceeds the lightest by more than its own shortest rollout. So none is empty while
    another has two rollouts.
    """
    rows = _even_out(_lightest_fit(sizes, num_rows), sizes)
    if all(_load(row, sizes) <= length for row in rows):
        return rows

    # There is little room to spare. Evening out never raises the greatest load, so rows that fit
    # before it also fit afterwards.
    rows = best_fit(sizes, length)
    if len(rows) > num_rows:
        raise ValueError(
            f"These {sum(sizes):,} tokens take {len(rows)} rows of {length}, "
            f"but rows is {num_rows}."
        )
    spare_rows: list[Row] = [[] for _ in range(num_rows - len(rows))]
    return _even_out(rows + spare_rows, sizes)


def _lightest_fit(sizes: list[int], num_rows: int) -> list[Row]:
    """Returns rows of unlimited length. The longest rollouts go first, each to the lightest row."""
    rows: list[Row] = [[] for _ in range(num_rows)]
    load_and_row = [(0, row) for row in range(num_rows)]  # This is a heap.
    for i in _longest_first(sizes):
        load, row = load_and_row[0]
        rows[row].append(i)
        heapq.heapreplace(load_and_row, (load + sizes[i], row))
    return rows


def _even_out(rows: list[Row], sizes: list[int]) -> list[Row]:
    """Returns the rows after exchanges between the heaviest and the lightest.

    A heaviest row that has no exchange to make is set aside. The lightest load only grows, so that
    row never again has a rollout that is shorter than its lead over the lightest.
    """
    by_load = sorted((_load(row, sizes), number) for number, row in enumerate(rows))
    while len(by_load) > 1:
        heavy_load, heavy = by_load.pop()
        light_load, light = by_load[0]
        moved = _exchange(rows[heavy], rows[light], sizes, gap=heavy_load - light_load)
        if moved:
            del by_load[0]
            bisect.insort(by_load, (heavy_load - moved, heavy))
            bisect.insort(by_load, (light_load + moved, light))
    return rows


def _exchange(heavy: Row, light: Row, sizes: list[int], gap: int) -> int:
    """Moves a rollout from `heavy` to `light`, or swaps two, whichever narrows their gap the most.

    Returns how many tokens `light` gained, which is 0 if nothing narrows the gap.
    """
    # One rollout of each size is enough to try. To take back a size of 0 is to take back nothing.
    heavy_by_size = {sizes[i]: i for i in heavy}
    light_by_size = {sizes[i]: i for i in light}
    sizes_to_give = list(heavy_by_size)
    sizes_to_take = [0, *light_by_size]
    if not sizes_to_give:
        return 0
    new_gaps = np.abs(gap - 2 * np.subtract.outer(sizes_to_give, sizes_to_take))
    give, take = np.unravel_index(new_gaps.argmin(), new_gaps.shape)
    if new_gaps[give, take] >= gap:
        return 0

    given_size = sizes_to_give[give]
    taken_size = sizes_to_take[take]
    heavy.remove(heavy_by_size[given_size])
    light.append(heavy_by_size[given_size])
    if taken_size:
        light.remove(light_by_size[taken_size])
        heavy.append(light_by_size[taken_size])
    return given_size - taken_size


def _longest_first(sizes: list[int]) -> list[int]:
    nonempty = [i for i, size in enumerate(sizes) if size]
    return sorted(nonempty, key=lambda i: -sizes[i])


def _load(row: Row, sizes: list[int]) -> int:
    return sum(sizes[i] for i in row)
