"""An example preprocessor and postprocessor. Each wraps dyn's default one.

dyn serve --dyn-preprocessor examples/processors.py:HouseRules \\
          --dyn-postprocessor examples/processors.py:Shouting
"""

from msgspec.structs import replace

from dyn_cli import api


class HouseRules:
    """A preprocessor that adds a system message, and stops the output at its first blank line."""

    def __init__(self, card: api.ModelCard) -> None:
        self._default = api.default_preprocessor(card)

    def encode(self, source: api.Chat | api.Text) -> api.Prompt:
        if isinstance(source, api.Text):
            return self._default.encode(source)
        if any(message["role"] == "system" for message in source.messages):
            raise api.InvalidRequest("This server sets its own system message.", "messages")
        rules = {"role": "system", "content": "Answer in one paragraph."}
        prompt = self._default.encode(replace(source, messages=[rules, *source.messages]))
        return api.Prompt(token_ids=prompt.token_ids, stop=("\n\n",))

    def decode(self, token_ids: list[int]) -> str:
        return self._default.decode(token_ids)


class Shouting:
    """A postprocessor that converts the generated text to capitals."""

    def __init__(self, card: api.ModelCard) -> None:
        self._default = api.default_postprocessor(card)

    def begin(self, request: api.Request) -> api.Answer:
        return ShoutedAnswer(self._default.begin(request))


class ShoutedAnswer:
    """The postprocessing state of one sequence."""

    def __init__(self, answer: api.Answer) -> None:
        self._answer = answer

    def push(self, token_ids: list[int], finish: api.FinishReason | None) -> api.Delta:
        delta = self._answer.push(token_ids, finish)
        return replace(delta, content=delta.content.upper())
