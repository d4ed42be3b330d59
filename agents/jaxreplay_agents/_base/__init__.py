"""The types, checks and small tools that every layer of the agents uses."""
