"""The agents, their networks and their registry."""
