"""The buffers that store items themselves."""
