"""Where the items' bytes lie."""
