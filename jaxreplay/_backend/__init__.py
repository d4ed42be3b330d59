"""All that depends on the compiler: barriers, array layouts, and reading compiled programs."""
