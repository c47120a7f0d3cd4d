from tests.sources.conftest import _temporary_working_directory  # noqa: F401
