"""`Endpoint`: one path on which the gateway takes model calls, and how such a call is read and metered.

Every endpoint gets the same keys, limits, budgets, routing, failover, cache and guardrails. Those all work on
a `Request`, which is JSON with a field `model`, so a body of another kind is shown to them in that form.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from multidict import CIMultiDict, MultiMapping

from gateway.dialects import CallParams, Dialect
from gateway.dialects.common.estimator import Estimator
from gateway.dialects.common.meter import UsageMeter
from middleware.request import Request

Pieces = list[bytes | memoryview]
"""A body in pieces, so that an edit needs no copy of the rest."""

StartMeter = Callable[[Request, CallParams], tuple[Request, UsageMeter]]
"""Gives a meter for one attempt, and the request with whatever asks the provider to report its usage."""


class BodyFormat(Protocol):
    """A kind of body, and where it names the model."""

    def read(
        self, body: bytes, headers: MultiMapping[str], path_params: Mapping[str, str]
    ) -> tuple[Request, int | None]:
        """Returns the request as JSON, and its input tokens if reading gave those. Raises `Refusal`.

        The JSON must hold all that decides the reply, since the cache tells calls apart by it. A large body
        is read in another process, by a pickled copy of this object.
        """

    def write(self, request: Request, new_model: str | None, headers: CIMultiDict[str]) -> Pieces:
        """Returns the body to send, and may set its `content-type` in `headers`.

        `new_model` is the provider's name for the model, or None if that is the name in `request`.
        """


class JsonBody:
    """A JSON object that names its model in `model`. It goes upstream byte for byte but for that."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def read(
        self, body: bytes, headers: MultiMapping[str], path_params: Mapping[str, str]
    ) -> tuple[Request, int | None]:
        return self._estimator.read(body)

    def write(self, request: Request, new_model: str | None, headers: CIMultiDict[str]) -> Pieces:
        if new_model is None:
            return [request.body]
        return [*request.pieces_with("model", new_model)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint:
    """It takes POST. A target can serve it if its provider lists the name of its `dialect`."""

    path: str
    """Under /v1, and under a provider's base URL. A segment `{model}` is sent with the provider's name."""
    dialect: Dialect
    """Gives the shape of its errors and headers, and finds its texts for the guardrails."""
    body: BodyFormat
    meter: StartMeter | None
    """None if the call only counts a prompt's tokens, which is free and takes nothing from any limit."""
    translates: bool = False
    """Whether a target that speaks another dialect can serve it too."""
