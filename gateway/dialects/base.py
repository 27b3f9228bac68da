"""What the gateway needs to know of a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from gateway.dialects.estimate import Estimator
from gateway.dialects.fields import refuse_lookalikes
from gateway.dialects.meter import UsageMeter
from middleware import Request, Usage
from middleware.clock import Clock
from middleware.errors import Failure, invalid
from middleware.limits.rules import Limit

MAX_MODEL_NAME = 256


class CallParams(msgspec.Struct, frozen=True, gc=False):
    """The few fields of a request that the gateway acts on."""

    model: str
    stream: bool
    output_cap: int | None
    choices: int = 1
    tier: str = ""


class ResourceRefs(NamedTuple):
    """What a request uses at the provider, besides its own model."""

    models: Sequence[str]
    own_objects: Sequence[str]
    """Must have been made by the caller's team."""
    other_objects: Sequence[str]
    """Ids that the caller may have made up, and that only must not be another team's."""


class Speech(Protocol):
    """The events of a streamed reply of plain text."""

    def opening(self, input_tokens: int = 0) -> list[bytes]: ...

    def saying(self, text: str) -> bytes: ...

    def closing(self, usage: Usage, cut_off: bool = False) -> list[bytes]: ...


class Dialect(ABC):
    name: str
    path: str
    """Under a provider's base URL."""
    request_id_header: str
    estimator: Estimator
    cap_fields: Sequence[str] = ()
    tier_field = "service_tier"

    def params(self, request: Request) -> CallParams:
        names = request.names
        if (joined := "".join(names)).casefold() != joined:
            refuse_lookalikes(names)
        model = request.get("model", "", str)
        if not model or len(model) > MAX_MODEL_NAME:
            raise invalid(f"The field `model` is required, with at most {MAX_MODEL_NAME} characters.")
        cap = None
        for name in self.cap_fields:
            # A negative cap is how some servers spell "none".
            if name in names and (value := request.get(name, -1, float)) >= (cap or 0):
                cap = int(value)
        stream = "stream" in names and request.get("stream", False, bool)
        choices = request.get("n", 1, int) if "n" in names else 1
        if choices < 1:
            raise invalid("The field `n` must be at least 1.")
        tier = request.get(self.tier_field, "", str) if self.tier_field in names else ""
        return CallParams(model, stream, cap, choices, tier)

    def resource_refs(self, request: Request) -> ResourceRefs | None:
        return None

    @abstractmethod
    def prepare(self, request: Request, params: CallParams) -> tuple[Request, UsageMeter]:
        """The request as it goes upstream, and the reader of its reply."""

    @abstractmethod
    def error_body(self, failure: Failure, request_id: str) -> dict[str, Any]: ...

    @abstractmethod
    def error_event(self, failure: Failure, request_id: str) -> bytes:
        """Ends a stream so that every client raises."""

    @abstractmethod
    def limit_headers(self, limit: Limit, remaining: int, reset_ms: int, clock: Clock) -> str:
        """Header lines for one unit, or none if the dialect has no name for it."""

    @abstractmethod
    def model_entry(self, name: str) -> dict[str, Any]: ...

    @abstractmethod
    def model_list(self, names: Sequence[str]) -> dict[str, Any]: ...

    def say(
        self, text: str, model: str, reply_id: str, usage: Usage, cut_off: bool = False
    ) -> dict[str, Any]:
        """A whole reply of plain text."""
        raise invalid(f"A layer answered with text, which a call for {self.name} can't return.")

    def speech(self, request: Request, reply_id: str) -> Speech:
        raise invalid(f"A layer answered with text, which a call for {self.name} can't return.")

    def say_in_events(self, text: str, request: Request, reply_id: str, usage: Usage) -> list[bytes]:
        speech, (first, *others) = self.speech(request, reply_id), text.split(" ")
        words = [first, *(f" {word}" for word in others)]
        return [*speech.opening(usage.input_tokens), *map(speech.saying, words), *speech.closing(usage)]
