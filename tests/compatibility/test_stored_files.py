"""Files that users stored with release 0.1.0 open whole.

That release (commit e820b28) wrote `version_1/disk_cache`, and its `dyn serve --dry-run --json`
gave the values in `version_1/resolved_configs.json`. Never write these files again with later code.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.server import run_dyn

STORED = Path(__file__).with_name("version_1")
CONFIGS = STORED / "configs"


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_a_config_file_gives_the_same_settings(name):
    expected = json.loads((STORED / "resolved_configs.json").read_text())[name]
    result = run_dyn("serve", "--dry-run", "--json", "--config", name, cwd=CONFIGS)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.replace(str(CONFIGS), "CONFIGS"))

    assert report["workers"] == expected["workers"]
    for pool, settings in zip(report["pools"] or [report], expected["settings"], strict=True):
        resolved = report["settings"] | pool["settings"]
        assert {key: resolved[key]["value"] for key in settings} == settings


def test_every_block_of_a_disk_cache_is_valid_and_reused(start_sim, tmp_path):
    directory = shutil.copytree(STORED / "disk_cache", tmp_path / "cache")
    verified = run_dyn("cache", directory, "--verify", "--json")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert json.loads(verified.stdout)["blocks"] == 5

    tiers = (
        "--dyn-kv-host-blocks",
        20,
        "--dyn-kv-disk-dir",
        directory,
        "--dyn-kv-disk-size",
        "1GiB",
    )
    with start_sim("--step-ms", 0, *tiers) as server:
        # The sim backend fails a request if a loaded block has the wrong bytes.
        def count_cached_tokens(prompt, **fields):
            response = server.complete(list(prompt), max_tokens=2, **fields)
            assert response.is_success, response.text
            return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        server.ready()
        assert count_cached_tokens(range(1000, 1049)) == 48
        assert count_cached_tokens(range(2000, 2033), cache_salt="tenant") == 32
        assert count_cached_tokens(range(2000, 2033)) == 0
