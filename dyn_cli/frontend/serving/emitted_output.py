"""What has arrived of one answer, kept so that another worker can go on from there."""

from dyn_cli.core.request import Delta, ToolCallDelta, join_calls


class EmittedOutput:
    """It keeps no deltas, which the garbage collector would have to walk again and again."""

    def __init__(self) -> None:
        self.deltas = 0
        self.token_ids: list[int] = []
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCallDelta] = []

    @property
    def is_blank(self) -> bool:
        return not (self._content or self._reasoning or self._calls)

    def add(self, delta: Delta) -> None:
        self.deltas += 1
        self.token_ids += delta.token_ids
        if delta.content:
            self._content.append(delta.content)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.tool_calls:
            self._calls += delta.tool_calls

    def joined(self) -> Delta | None:
        if not self.deltas:
            return None
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        return Delta(self.token_ids, content, None, reasoning, join_calls(self._calls))
