"""The flags on a table's rows, from which its episodes' ends are found. Each is bool[rows].

A table has only some of them, and that it has a flag matters even if the flag is never set.

| Flag          | It comes from      | It is set where                                             |
|---------------|--------------------|-------------------------------------------------------------|
| terminated    | a column           | the episode terminated, or for older writers timed out      |
| truncated     | a column           | the episode met a time limit                                |
| done          | a column           | the episode ended, for either reason                        |
| start         | a column           | an episode begins                                           |
| d3rlpy_end    | a column           | d3rlpy's `episode_terminals` ends the episode               |
| zero_mask     | `masks`            | that column is 0                                            |
| zero_discount | `discount`         | that column is 0                                            |
| invalid       | `valids`           | that column is 0                                            |
| open          | every table        | no later row tells that this environment's episode is over  |
| restart       | an id or a counter | the next row has another episode's id, or counts anew       |
| gap           | a counter          | the counter skips, so rows are missing before the next      |
| autoreset     | the rewards        | the environment only reset                                  |
| jump          | `next_obs`         | the next observation is not the next row's observation      |
"""

import numpy as np

Flags = dict[str, np.ndarray]

LOGGED_FLAGS = ("terminated", "truncated", "done", "start", "d3rlpy_end")  # These are columns.


def logged_flag_names(flags: Flags) -> set[str]:
    """Returns those of `LOGGED_FLAGS` that a table has."""
    return flags.keys() & LOGGED_FLAGS


def flagged_ends(flags: Flags, rows: int) -> np.ndarray:
    """Returns bool[rows], true where a row's own logged flag says that it ends an episode."""
    never = np.zeros(rows, bool)
    # d3rlpy also sets `terminals` on the row before an episode's last, where it does not end.
    is_last = flags.get("d3rlpy_end", flags.get("terminated", never))
    return is_last | flags.get("truncated", never) | flags.get("done", never)


def steps_so_far(is_end: np.ndarray) -> np.ndarray:
    """Returns int[rows], each row's position in its episode, from 1."""
    row = np.arange(len(is_end))
    is_first = np.roll(is_end, 1)
    first_row = np.maximum.accumulate(np.where(is_first, row, 0))
    return row - first_row + 1


def episode_lengths(is_end: np.ndarray) -> np.ndarray:
    """Returns int[ends], the rows of each episode that has an end."""
    return steps_so_far(is_end)[is_end]
