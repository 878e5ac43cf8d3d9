"""The timeouts and limits that frontends and workers enforce.

These records are apart from `settings.py` so that a child process can decode them without importing
the option table. Each field holds the `--dyn-` option of the same name, which `options/table.py`
describes.
"""

from msgspec import Struct


class FaultToleranceSettings(Struct, frozen=True, kw_only=True):
    """The timeouts after which a process counts as failed, and the limits on retries."""

    startup_timeout_s: float
    stall_timeout_s: float
    progress_timeout_s: float
    max_mask_time_s: float
    drain_timeout_s: float
    wait_timeout_s: float
    max_tries: int
    max_restarts: int
    crash_window_s: float
    parked_retry_s: float


class RequestLimits(Struct, frozen=True, kw_only=True):
    """The limits that a frontend puts on requests and clients. Sizes are in bytes."""

    max_queue: int
    max_connections: int
    max_request_memory: int
    max_body_size: int
    max_header_size: int
    max_json_depth: int
    max_json_values: int
    max_messages: int
    max_tools: int
    max_inputs: int
    max_media_items: int
    max_media_size: int
    max_image_pixels: int
    max_audio_duration_s: float
    media_timeout_s: float
    max_stops: int
    max_n: int
    header_timeout_s: float
    body_timeout_s: float
    keep_alive_timeout_s: float
    max_stream_buffer: int


class AutoscalingSettings(Struct, frozen=True, kw_only=True):
    """The settings of the autoscaling rule."""

    target_utilization: float
    scale_down_delay_s: float
