import pytest


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A function that writes `c.yaml`, and returns the arguments that select it."""
    monkeypatch.chdir(tmp_path)

    def write(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return "--config", "c.yaml"

    return write
