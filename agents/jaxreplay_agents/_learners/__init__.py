"""The agents, their networks, their registry and the policy file."""
