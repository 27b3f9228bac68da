"""The ways in which a request to a provider fails. No text here holds an address or a credential."""

from middleware import UpstreamError


class Unreachable(Exception):
    """No connection could be made, so nothing was sent. The text names the cause."""


class BadReply(Exception):
    """The provider sent something that can't be used. The text completes "The provider ..."."""


class StreamError(UpstreamError):
    """The provider's own error event, after its output had begun."""

    def __init__(self, message: str, *, code: str | None, stands_for: int, delivered: bool) -> None:
        super().__init__(message, retryable=False)
        if code is not None:
            self.code = code
        self.stands_for = stands_for
        """The HTTP status that the error would have had before the stream began."""
        self.delivered = delivered
        """Whether the caller already has the error, in a form on which every client raises."""
