import pytest

from dyn_cli.process.limits import read_total_memory


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_caps_the_total_memory(tmp_path, file):
    physical = read_total_memory(tmp_path)
    (tmp_path / "memory").mkdir()
    for text, expected in (("max\n", physical), (f"{2**62}\n", physical), ("4096\n", 4096)):
        (tmp_path / file).write_text(text)
        assert read_total_memory(tmp_path) == expected
