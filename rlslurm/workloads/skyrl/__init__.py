"""SkyRL's Tinker server, and a client that runs against it."""
