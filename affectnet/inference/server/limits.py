"""The limits of one server on uploads and on concurrent requests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The limits beyond which a request is rejected.

    Attributes:
        max_megabytes: The maximum size of an upload, in units of 1,000,000 bytes.
        max_minutes: The maximum decoded duration of a recording.
        max_requests: The maximum number of requests that are uploading, queued or running.
    """

    max_megabytes: float = 250
    max_minutes: float = 120
    max_requests: int = 32

    @property
    def max_bytes(self) -> int:
        return round(self.max_megabytes * 1e6)

    @property
    def max_seconds(self) -> float:
        return self.max_minutes * 60
