"""What every layer uses: action spaces, errors, archives and pytree tools."""
