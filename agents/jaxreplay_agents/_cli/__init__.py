"""What the commands do. Their entry point is `jaxreplay_agents.cli`."""
