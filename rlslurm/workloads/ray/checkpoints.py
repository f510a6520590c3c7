"""Only the command knows what it saves, and where it goes on from."""

STARTS_OVER = False
