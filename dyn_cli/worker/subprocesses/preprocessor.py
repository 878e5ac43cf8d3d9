"""A frontend's helper process, which runs the engine's preprocessor or a user's."""

import logging

from dyn_cli.backends.registry import load_backend
from dyn_cli.core.errors import ConfigError, EngineError, ErrorInfo, InvalidRequest
from dyn_cli.core.processing import Chat, Preprocessor, Text
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.helper import DecodeRequest, HelperJob, HelperReply
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.worker.plugins import checked
from dyn_cli.worker.processors import checked_prompt, load_preprocessor

log = logging.getLogger("dyn_cli.helper")


def main(job: HelperJob, parent: ParentConnection) -> None:
    preprocessor = load_preprocessor(job.stage, load_backend(job.backend), job.card)
    if job.must_chat:
        try:
            preprocessor.encode(Chat(messages=[{"role": "user", "content": "Hello"}]))
        except InvalidRequest as error:
            fix = "Pass a template that works with --chat-template"
            if job.card.content_format != "auto":
                fix += ", or remove --chat-template-content-format"
            raise ConfigError(
                f"No code can chat with this model. For dyn, {job.stage.reason}. "
                f"{str(error).rstrip('.')}. {fix}."
            ) from error
    parent.report(HelperReady())
    while True:
        parent.report(_answer(preprocessor, parent.receive(Chat | Text | DecodeRequest)))


def _answer(preprocessor: Preprocessor, question: Chat | Text | DecodeRequest) -> HelperReply:
    try:
        if isinstance(question, DecodeRequest):
            return HelperReply(text=checked(preprocessor.decode(question.token_ids), str))
        return HelperReply(prompt=checked_prompt(preprocessor.encode(question)))
    except InvalidRequest as error:
        return HelperReply(failure=ErrorInfo.of(error))
    except Exception as error:  # one bad request must not cost a restart
        log.exception("The preprocessor failed.")
        message = f"The preprocessor failed with {type(error).__name__}. The server's log has more."
        return HelperReply(failure=ErrorInfo.of(EngineError(message)))


if __name__ == "__main__":
    run_child(HelperJob, main)
