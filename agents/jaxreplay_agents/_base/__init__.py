"""What every layer uses: actions, observations, errors, archives, scaling and pytree tools."""
