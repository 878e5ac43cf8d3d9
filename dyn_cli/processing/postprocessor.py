"""dyn's own postprocessor: text and stop strings."""

from functools import partial

from dyn_cli.core.card import ModelCard
from dyn_cli.core.request import Delta, FinishReason, Request
from dyn_cli.processing.detokenizer import Detokenizer
from dyn_cli.processing.stops import StopScanner
from dyn_cli.processing.tokenizer import load_tokenizer


class DynPostprocessor:
    def __init__(self, card: ModelCard) -> None:
        tokenizer = load_tokenizer(card)
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = frozenset(n for n, token in added.items() if token.special)

    def begin(self, request: Request) -> "TextAnswer":
        skipped = self._special_ids if request.decoding.skip_special_tokens else ()
        return TextAnswer(request, Detokenizer(self._decode, request.token_ids, skipped))


class TextAnswer:
    def __init__(self, request: Request, detokenizer: Detokenizer) -> None:
        keep_stop = request.decoding.include_stop_str_in_output
        self._detokenizer = detokenizer
        self._stops = StopScanner(request.decoding.stop, keep_match=keep_stop)
        self._silent_ids = () if keep_stop else request.sampling.stop_token_ids
        self._unarmed_tokens = request.sampling.min_tokens

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        content = ""
        # Token by token, so that the count of tokens used does not depend on their chunking.
        for used, token_id in enumerate(token_ids, 1):
            if finish == "stop" and used == len(token_ids) and token_id in self._silent_ids:
                break
            self._unarmed_tokens -= 1
            text = self._detokenizer.push(token_id)
            content += self._stops.push(text, armed=self._unarmed_tokens < 0)
            if self._stops.stopped:
                return Delta(token_ids[:used], content, "stop")
        if finish:
            content += self._stops.push(self._detokenizer.flush(), armed=self._unarmed_tokens < 0)
            content += self._stops.flush()
        return Delta(token_ids, content, "stop" if self._stops.stopped else finish)
