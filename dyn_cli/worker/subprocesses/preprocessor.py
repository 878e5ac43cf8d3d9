"""A frontend's helper process, which runs the engine's preprocessor or a user's."""

import logging

from dyn_cli.backends.registry import load_backend
from dyn_cli.core.errors import ConfigError, EngineError, ErrorInfo, InvalidRequest
from dyn_cli.core.processing import Chat, Preprocessor, Text
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.helper import DecodeRequest, HelperJob, HelperReply
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.worker.plugins import validate_as, validate_prompt
from dyn_cli.worker.processors import load_preprocessor

log = logging.getLogger("dyn_cli.helper")  # `__name__` is "__main__" here.


def main(job: HelperJob, parent: ParentConnection) -> None:
    preprocessor = load_preprocessor(job.preprocessor, load_backend(job.backend), job.card)
    if job.must_chat:
        _check_can_chat(preprocessor, job)
    parent.report(HelperReady())
    while True:
        parent.report(_handle_request(preprocessor, parent.receive(Chat | Text | DecodeRequest)))


def _check_can_chat(preprocessor: Preprocessor, job: HelperJob) -> None:
    """Fail the launch if this preprocessor, like dyn's own, cannot render the chat template."""
    try:
        preprocessor.encode(Chat(messages=[{"role": "user", "content": "Hello"}]))
    except InvalidRequest as error:
        fix = "Pass a template that works with --chat-template"
        if job.card.content_format != "auto":
            fix += ", or remove --chat-template-content-format"
        raise ConfigError(
            "No preprocessor can render this model's chat template. dyn's cannot, because "
            f"{job.preprocessor.reason}. {str(error).rstrip('.')}. {fix}."
        ) from error


def _handle_request(
    preprocessor: Preprocessor, request: Chat | Text | DecodeRequest
) -> HelperReply:
    try:
        if isinstance(request, DecodeRequest):
            return HelperReply(text=validate_as(preprocessor.decode(request.token_ids), str))
        return HelperReply(prompt=validate_prompt(preprocessor.encode(request)))
    except InvalidRequest as error:
        return HelperReply(failure=ErrorInfo.from_error(error))
    except Exception as error:  # One bad request must not force a restart of this process.
        log.exception("The preprocessor failed.")
        message = f"The preprocessor failed with {type(error).__name__}. See the server's log."
        return HelperReply(failure=ErrorInfo.from_error(EngineError(message)))


if __name__ == "__main__":
    run_child(HelperJob, main)
