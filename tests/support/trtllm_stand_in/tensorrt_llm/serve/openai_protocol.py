from typing import Any, Literal

from pydantic import BaseModel


class FunctionDefinition(BaseModel, extra="forbid"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatCompletionToolsParam(BaseModel, extra="forbid"):
    type: Literal["function"] = "function"
    function: FunctionDefinition
