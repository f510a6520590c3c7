"""Python imports this as it starts, and may do so twice if the image has a module of this name too."""

import verl_hooks  # noqa: F401
