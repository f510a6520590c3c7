from tests.runs.conftest import scene  # noqa: F401
