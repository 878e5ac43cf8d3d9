"""The copy that a `dyn frontend` keeps of a worker's model files."""

import shutil
from pathlib import Path

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.ipc.link import ModelFiles
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.models.remote import _store_model
from tests.support.in_process import build_model_spec


def test_fetching_again_makes_no_new_copy_and_a_deleted_one_comes_back(card):
    received = ModelFiles(build_model_spec(card), {"tokenizer.json": b"{}"})
    with open_run_dir(None) as run_dir:
        models = [_store_model(received, resolve_settings([], {}), run_dir) for _ in range(3)]
        assert len(list(run_dir.path.glob("model-*"))) == 1
        shutil.rmtree(run_dir.path)
        run_dir.restore()
        assert Path(models[0].card.tokenizer_dir, "tokenizer.json").read_bytes() == b"{}"
