"""How well a fixed number of environments explains the order of a `Buffer`'s steps.

If each of n environments gives a row to every add, a step's successor lies n rows later. That
distance is the stride. Here two environments, a and b, take turns, and b is reset with no flag:

    row          0        1        2        3        4        5
    step         a0->a1   b0->b1   a1->a2   c0->c1   a2->a3   c1->c2
    link         yes      no       yes      yes      no       no
    start        yes      yes      no       yes      no       no
    loose end    no       yes      no       no       yes      yes
    break        no       yes      no       no       no       no

A link is a step that the row one stride later continues. A start is a step that does not continue
the row one stride earlier. A loose end is a step that is no link, though it has not ended. A break
is a loose end that does have a row one stride later.
"""

import numpy as np

from jaxreplay.datasets._observation_index import ObservationIndex

_MAX_PROBES = 64  # At most so many breaks are tried against every stride.
_CHANCE_MATCHES = 3  # So many matches of recurring observations prove nothing.
_CLEAR_MARGIN = 1.5  # A stride stands out if others break at least so many times as often.


class Stride:
    """The supposition that each step's successor lies `distance` rows later."""

    def __init__(self, index: ObservationIndex, distance: int) -> None:
        self._index = index
        self.distance = distance

    def chains(self) -> np.ndarray:
        """Returns int[steps], the environment that this stride gives each step."""
        return np.arange(self._index.num_steps) % self.distance

    def count_links(self) -> int:
        """Returns how many steps are continued one stride later."""
        return int(self._is_link().sum())

    def fits_exactly(self) -> bool:
        """Returns whether the stride has links and no break, and nothing else speaks against it."""
        if 2 * self.distance > self._index.num_steps:
            return False
        if not self.count_links() or len(self._breaks()):
            return False
        # A row that was masked in the last add leaves no break.
        return self.distance == 1 or not self.surely_cuts_an_episode()

    def may_cut_an_episode(self) -> bool:
        """Returns whether a later start may continue one of the loose ends."""
        loose_ends = self._loose_ends()
        candidates = self._index.search(loose_ends, among=np.flatnonzero(self._is_start()))
        return bool((candidates.latest > loose_ends).any())

    def surely_cuts_an_episode(self) -> bool:
        """Returns whether a later start continues a loose end, by an observation that is unique."""
        loose_ends = self._loose_ends()
        candidates = self._index.search(loose_ends)
        has_one_later = (candidates.number == 1) & (candidates.latest > loose_ends)
        return bool((has_one_later & self._is_start()[candidates.latest]).any())

    def best_alternative(self) -> "Stride | None":
        """Returns the stride that continues the most of this one's breaks, if any does."""
        keys = self._index.keys
        breaks = self._breaks()
        max_distance = self._index.num_steps // 2
        matches_by_distance = np.zeros(max_distance + 1, int)
        for step in breaks[:: len(breaks) // _MAX_PROBES + 1]:
            later_keys = keys.obs[step + 1 : step + 1 + max_distance]
            is_match = abs(later_keys - keys.next_obs[step]) <= keys.radius
            matches_by_distance[1 : len(is_match) + 1] += is_match
        if not matches_by_distance.any():
            return None
        return Stride(self._index, int(matches_by_distance.argmax()))

    def breaks_only_at_resets(self, alternative: "Stride | None") -> bool:
        """Returns whether the breaks are resets with no flag, so that other matches are chance."""
        if not len(self._breaks()):
            return True
        if not self._stands_out(alternative) or self._most_breaks_have_one_successor():
            return False
        return alternative is None or not self._breaks_resume_at(alternative)

    def _stands_out(self, alternative: "Stride | None") -> bool:
        """Returns whether other strides do clearly worse, as they would not if this were wrong."""
        others = [Stride(self._index, self.distance + 1)]
        if alternative is not None:
            others.append(alternative)
        return all(
            _CLEAR_MARGIN * self._break_rate() <= other._break_rate()
            for other in others
            if other.distance < self._index.num_steps
        )

    def _most_breaks_have_one_successor(self) -> bool:
        """Returns whether more breaks than chance explains match just one start, a later one."""
        breaks = self._breaks()
        candidates = self._index.search(breaks, among=np.flatnonzero(self._is_start()))
        has_one_later = (candidates.number == 1) & (candidates.latest > breaks)
        return bool(has_one_later.sum() > len(breaks) / 2 + _CHANCE_MATCHES)

    def _breaks_resume_at(self, other: "Stride") -> bool:
        """Returns whether the breaks go on at the distance of `other`, as resets would not.

        That distance is shorter than the stride after a masked row, and longer if each environment
        adds several steps at a time.
        """
        breaks = self._breaks()
        breaks = breaks[breaks + other.distance < self._index.num_steps]
        is_continued = other._is_link()[breaks]
        num_resumed = np.sum(is_continued & self._is_start()[breaks + other.distance])
        if other.distance < self.distance:
            return bool(num_resumed >= len(breaks) / 2)
        return bool(is_continued.all() and num_resumed > _CHANCE_MATCHES)

    def _is_link(self) -> np.ndarray:
        return self._index.is_continued_after(self.distance)

    def _is_start(self) -> np.ndarray:
        is_start = np.ones(self._index.num_steps, bool)
        is_start[self.distance :] = ~self._is_link()[: -self.distance]
        return is_start

    def _loose_ends(self) -> np.ndarray:
        return np.flatnonzero(~self._index.ended & ~self._is_link())

    def _breaks(self) -> np.ndarray:
        loose_ends = self._loose_ends()
        return loose_ends[loose_ends + self.distance < self._index.num_steps]

    def _break_rate(self) -> float:
        num_breaks = len(self._breaks())
        return num_breaks / max(num_breaks + self.count_links(), 1)
