"""Builds the engine's requests for the two halves of a split request."""

from msgspec.structs import replace

from dyn_cli.core.request import Request, Sampling
from dyn_cli.ipc.link import GenerateRequest
from dyn_cli.worker.handles import EngineHandle
from dyn_cli.worker.migration import build_resumed_request

# The decode worker computes the prompt's last token again, and samples every token itself.
_ONE_TOKEN = Sampling(max_tokens=1, temperature=0, ignore_eos=True)


def build_prefill_request(request: Request, emitted: list[int], engine: EngineHandle) -> Request:
    """Return the request that computes the KV of the prompt and of the tokens in `emitted`."""
    if not engine.has_own_transport:
        sampling = replace(_ONE_TOKEN, priority=request.sampling.priority)
        token_ids = request.token_ids + emitted
        return replace(request, token_ids=token_ids, sampling=sampling, structured_outputs=None)
    # An engine's own prefill may sample the first token, so it gets what the decode engine gets.
    if emitted:
        grammar = request.grammar if engine.info.resumes else None
        request = build_resumed_request(replace(request, grammar=grammar), emitted, engine.info)
    return replace(request, prefills_only=True)


def apply_handoff(message: GenerateRequest, engine: EngineHandle) -> GenerateRequest:
    """Give a message's handoff to the engine, or turn it into a pull from the prefill worker."""
    transfer = message.transfer
    if not (transfer and transfer.handoff):
        return message
    if engine.has_own_transport:
        request = replace(message.request, handoff=transfer.handoff)
        return replace(message, request=request, transfer=None)
    return replace(message, transfer=replace(transfer, peer=transfer.handoff.decode()))
