"""All that depends on the compiler or on JAX's version, and the reading of compiled programs."""
