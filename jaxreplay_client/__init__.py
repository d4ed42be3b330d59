"""Feeds a buffer that `jaxreplay.serve` holds in another process. It needs NumPy and PyArrow."""

from jaxreplay_client._batch import Batch
from jaxreplay_client._client import Client, connect

__all__ = ["Batch", "Client", "connect"]
