"""Each of the Hugging Face Hub's errors becomes a message that names the fix."""

from types import SimpleNamespace

import pytest
from huggingface_hub import errors

from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.launcher.models.download import _convert_error


def make_http_error(error_type, status):
    return error_type("no", response=SimpleNamespace(status_code=status, headers={}, request=None))


@pytest.mark.parametrize(
    ("repo", "error", "error_type", "fix"),
    [
        ("org/m", make_http_error(errors.GatedRepoError, 403), ConfigError, "Accept its terms"),
        ("org/m", make_http_error(errors.RevisionNotFoundError, 404), ConfigError, "--revision"),
        ("a/b/c", errors.HFValidationError(), ConfigError, "such as org/model"),
        ("org/m", make_http_error(errors.HfHubHTTPError, 401), ConfigError, "set HF_TOKEN"),
        ("org/m", errors.OfflineModeIsEnabled(), ConfigError, "HF_HUB_OFFLINE is set"),
        ("org/m", make_http_error(errors.HfHubHTTPError, 503), LaunchError, "Check the network"),
        ("org/m", TimeoutError(), LaunchError, "TimeoutError. Check the network"),
    ],
)
def test_the_message_names_the_model_and_the_fix(repo, error, error_type, fix):
    converted = _convert_error(SimpleNamespace(repo=repo, revision="v9"), error)
    assert type(converted) is error_type
    assert repo in str(converted)
    assert fix in str(converted)
