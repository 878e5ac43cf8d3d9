import json
from pathlib import Path
from types import SimpleNamespace


def load_pretrained_config(model_name_or_path, trust_remote_code=False):
    return SimpleNamespace(**json.loads(Path(model_name_or_path, "config.json").read_text()))
