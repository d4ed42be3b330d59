"""The server by which other processes feed a `Stateful`. `jaxreplay_client` has the protocol."""
