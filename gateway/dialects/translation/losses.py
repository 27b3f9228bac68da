"""A translation loses nothing in silence: it names what it leaves out, or it refuses the call."""

import re
from typing import Any

from gateway.dialects.common.losses import Losses
from gateway.dialects.common.request_writer import TranslationTarget
from middleware.errors import Refusal

MAX_QUOTED_NAME = 64
_MAX_DROPPED = 40
_is_fit_for_a_header = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_VERSION = re.compile(r"_[0-9]{8}$")
"""It ends the types of Anthropic's tools."""


class Untranslatable(Refusal):
    """A request can't be put in a target's dialect."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="invalid_request")


class TranslationLosses(Losses):
    """Collects the names for `x-gateway-dropped`, and raises `Untranslatable` for a loss that matters."""

    def __init__(self, target: TranslationTarget) -> None:
        self._target = target
        self._dropped: dict[str, None] = {}

    @property
    def dropped(self) -> list[str]:
        return list(self._dropped)

    def drop(self, name: str) -> None:
        if len(self._dropped) < _MAX_DROPPED:
            self._dropped[name if _is_fit_for_a_header(name) else "other"] = None

    def refuse(self, name: Any, what: str = "", at: str = "") -> None:
        """Raises, unless the provider's entry says to drop it."""
        name = str(name)[:MAX_QUOTED_NAME]
        if name not in self._target.drop and _VERSION.sub("", name) not in self._target.drop:
            path = self.path_to(at)
            where = f" It is at `{path}`." if path else ""
            raise Untranslatable(
                f"This model is reached through the {self._target.dialect} dialect, and {what}`{name}` can't "
                f"be translated into it without changing the request's meaning.{where}"
            )
        self.drop(name)
