import pytest


@pytest.fixture(autouse=True)
def file_writer(tmp_path, monkeypatch):
    """Write files to the working directory, against which `tests.core.helpers` resolves paths in rules."""
    monkeypatch.chdir(tmp_path)

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file
