"""A batch that is on its way to the caller."""

from jaxreplay._host.writes import Write


class Delivery:
    """The effects of a draw, which happen only if its caller claims it.

    The caller does so as its very last step, outside the lock. Until then, any draw, locked write
    or flush of the queue cancels the draw. Its caller, if it is still there, then draws again. So
    an interrupted draw needs no clean-up.

    A claim and a cancellation may race. Each appends its verdict to a list, which is a single step,
    and the first verdict stands.

    Attributes:
        num_drawn: The valid rows, for a rate limit to count.
        write: What a `take` or `pop` does to its items.
    """

    def __init__(self, num_drawn: int = 0, write: Write | None = None) -> None:
        self.num_drawn = num_drawn
        self.write = write
        self._verdicts: list[bool] = []  # True is a claim.

    def claim(self) -> bool:
        """Returns whether the result is now the caller's."""
        # This is no call of `append`, after which Python could run a signal handler.
        self._verdicts += [True]
        return self._verdicts[0]

    def cancel(self) -> bool:
        """Returns whether the draw is void, which it is unless it was claimed first."""
        self._verdicts += [False]
        return not self._verdicts[0]

    @property
    def is_claimed(self) -> bool:
        return self._verdicts[:1] == [True]
