"""What takes up room: the cache and checkpoints, who needs them, and their removal."""
