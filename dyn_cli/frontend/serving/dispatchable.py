"""What the dispatcher needs from a sequence."""

from collections.abc import Sequence
from typing import Protocol

from dyn_cli.core.errors import DynError
from dyn_cli.core.kv_transfer import KvTransfer
from dyn_cli.core.media import MediaSpan
from dyn_cli.core.packed import PackedTokens
from dyn_cli.core.request import Request
from dyn_cli.core.revision import RequestVersion
from dyn_cli.frontend.models.worker_client import StreamListener
from dyn_cli.frontend.request_record import AttemptRecord
from dyn_cli.frontend.serving.attempt import WorkerAttempt
from dyn_cli.frontend.serving.poison import CrashHistory
from dyn_cli.frontend.serving.request import RequestContext, RoutingPin
from dyn_cli.router.router import RouteCandidate


class Dispatchable(StreamListener, Protocol):
    """Work that the dispatcher can place on a worker. The dispatcher sets `route` and `attempt`."""

    request: Request
    prompt_ids: PackedTokens
    media_spans: Sequence[MediaSpan]
    context: RequestContext
    pin: RoutingPin
    crash_history: CrashHistory
    route: RouteCandidate | None
    """The router's latest decision."""
    attempt: WorkerAttempt | None
    """None while the work waits, and after it has ended."""
    version: RequestVersion
    """The version of the latest attempt."""
    failed_handoffs: int
    """The number of splits that have failed since the work last had a first output."""
    expands_media: bool
    attempt_records: list[AttemptRecord]

    @property
    def token_ids(self) -> PackedTokens:
        """The tokens that the next worker has to prefill or find in its cache."""

    @property
    def num_tokens(self) -> int:
        """The length of `token_ids`, without building them."""

    @property
    def has_output(self) -> bool: ...

    @property
    def is_split(self) -> bool:
        """Whether the work's prompt is on a prefill worker, or on its way from there."""

    def discard_output(self) -> bool:
        """Forget the output so far and return True, unless the client already has some of it."""

    def send(self, attempt: WorkerAttempt, transfer: KvTransfer | None) -> None:
        """Send the work on the attempt's stream, or raise a `RequestError`."""

    def fail(self, error: DynError) -> None: ...
