"""Re-exports two functions of `model_support`."""

from dyn_cli.processing.model_support import check_generates_text as check_generates_text
from dyn_cli.processing.model_support import (
    describe_unserved_abilities as describe_unserved_abilities,
)
