"""The reference to one media item that an API's parser leaves in a conversation."""

from msgspec import Struct

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.media import MediaKind, build_item_error


class MediaSource(Struct, frozen=True):
    """Where an item's bytes are. A content part has this under `source` until it is loaded."""

    kind: MediaKind
    url: str
    """A `data:`, `http:`, `https:` or `file:` URL."""
    path: str
    """The item's place in the client's request."""
    part_type: str = ""
    """The `type` of the client's content part."""
    in_history: bool = False

    def build_error(self, problem: str) -> InvalidRequest:
        return build_item_error(self.kind, self.path, problem)


class MediaProblem(Exception):
    """An item cannot be loaded. The message continues a sentence whose subject is the item."""
