"""From settings to a plan, and from a plan to one standalone script."""
