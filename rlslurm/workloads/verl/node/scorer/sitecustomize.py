"""Python imports this as it starts. Ray's workers find the wrapped functions again by the other module's name."""

import verl_scorer  # noqa: F401
