"""What every layer uses: action spaces, errors, archives, scaling and pytree tools."""
