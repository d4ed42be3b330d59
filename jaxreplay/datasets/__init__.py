"""Logged episodes: from files or your arrays into a buffer, and from a buffer to a file."""

from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._statistics import Statistics
from jaxreplay.datasets._stream import Stream, load

__all__ = ["Episodes", "Statistics", "Stream", "load"]
