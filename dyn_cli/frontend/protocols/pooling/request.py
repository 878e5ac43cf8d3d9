"""Parses the bodies of the pooling routes, as OpenAI, vLLM, Cohere and Jina spell them."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.request import TokenId
from dyn_cli.frontend.protocols.common.fields import OPENAI_IGNORED_FIELDS, FieldValidator
from dyn_cli.frontend.serving.pooling import PoolingInput, PoolingRequest
from dyn_cli.frontend.serving.request import RoutingPin
from dyn_cli.frontend.validation import Json, convert_fields

_Positive = Annotated[int, Meta(ge=1)]
_Texts = str | Annotated[list[str], Meta(min_length=1)]

_UNSUPPORTED = {
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "max_chunks_per_doc": (1,),
    "max_tokens_per_query": (0,),
    **dict.fromkeys(("rank_fields", "instruction", "chat_template_kwargs", "input_type"), ()),
}
_REPLACEMENTS = {
    "messages": "input, with plain text",
    "normalize": "use_activation",
    "activation": "use_activation",
    "top_k": "top_n",
    "texts": "input or documents",
}
_SCORE_ALIASES = {
    **dict.fromkeys(("queries", "data_1"), "text_1"),
    **dict.fromkeys(("documents", "items", "data_2"), "text_2"),
}


class PoolingBody(Struct, kw_only=True):
    """The fields that all pooling routes have."""

    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] = 0
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    dyn: RoutingPin = RoutingPin()

    def build_request(self, inputs: list[PoolingInput], **options: Any) -> PoolingRequest:
        if self.truncate_prompt_tokens == 0:
            param = "truncate_prompt_tokens"
            raise InvalidRequest(f"{param} is 0, which would leave an empty input.", param)
        return PoolingRequest(
            model=self.model,
            inputs=inputs,
            max_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            use_activation=self.use_activation,
            priority=self.priority,
            cache_salt=self.cache_salt,
            pin=self.dyn,
            **options,
        )


class ClassifyBody(PoolingBody, kw_only=True):
    """The body of /classify."""

    input: str | Annotated[list[TokenId | str | list[TokenId]], Meta(min_length=1)]
    add_special_tokens: bool = True

    def list_inputs(self) -> list[PoolingInput]:
        """Read `input`: a text, a list of token ids, or a list of texts and lists of token ids."""
        if isinstance(self.input, str):
            return [PoolingInput(self.input, "input")]
        token_ids = [item for item in self.input if isinstance(item, int)]
        if len(token_ids) == len(self.input):
            return [PoolingInput(token_ids, "input")]
        if token_ids:
            raise InvalidRequest("input mixes token ids with whole inputs.", "input")
        return [
            PoolingInput(item, f"input[{n}]")
            for n, item in enumerate(self.input)
            if not isinstance(item, int)
        ]


class EmbeddingsBody(ClassifyBody, kw_only=True):
    """The body of /v1/embeddings."""

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Positive | None = None


class _Document(Struct):
    """A document to rerank, in Cohere's and Jina's longer form."""

    text: str


class RerankBody(PoolingBody, kw_only=True):
    """The body of /v1/rerank."""

    query: str
    documents: Annotated[list[str | _Document], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] = 0

    def list_texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def list_pairs(self) -> list[PoolingInput]:
        texts = enumerate(self.list_texts())
        return [PoolingInput(text, f"documents[{n}]", self.query) for n, text in texts]


class ScoreBody(PoolingBody, kw_only=True):
    """The body of /score."""

    text_1: _Texts
    text_2: _Texts

    def list_pairs(self) -> list[PoolingInput]:
        """Pair one query with every document, or each query with the document at its index."""
        queries, documents = (
            [texts] if isinstance(texts, str) else texts for texts in (self.text_1, self.text_2)
        )
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"The request has {len(queries)} queries and {len(documents)} documents. Send one "
                "query, or one for each document.",
                "text_1",
            )
        return [
            PoolingInput(document, f"text_2[{n}]", queries[n % len(queries)])
            for n, document in enumerate(documents)
        ]


Body = TypeVar("Body", bound=PoolingBody)


def parse_body(kind: type[Body], fields: Json, validator: FieldValidator) -> Body:
    if kind is ScoreBody:
        fields = {_SCORE_ALIASES.get(name, name): value for name, value in fields.items()}
    known = {*kind.__struct_fields__, *OPENAI_IGNORED_FIELDS}
    validator.check(fields, known, _UNSUPPORTED, replacements=_REPLACEMENTS)
    validator.check(fields.get("dyn"), RoutingPin.__struct_fields__, within="dyn")
    return convert_fields(fields, kind)
