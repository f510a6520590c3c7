"""What builds the manual: the generators of its reference pages, and the hooks of its site."""
