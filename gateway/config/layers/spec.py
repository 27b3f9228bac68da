"""What the registry knows about a built-in layer, and what the layer's own functions are given."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Generic, TypeVar

from gateway.config.errors import ConfigErrors, ConfigPath
from gateway.config.fields import Section
from middleware.clock import Clock
from middleware.guardrails.judge import Ask
from middleware.guardrails.verdict import Check
from middleware.layer import Middleware
from middleware.layers import Budget, Metrics, RateLimit
from middleware.store import MemoryCache, RedisCache

Options = TypeVar("Options", bound=Section)


class LayerScope(StrEnum):
    """A kind of stack that a layer can be listed in."""

    ORG = "org"
    """The top-level `stack`, around every model call."""
    TEAM = "team"
    """A team's `stack`, around that team's model calls."""
    TURN = "turn"
    """An agent's `stack.turn`."""
    STEP = "step"
    """An agent's `stack.step`."""
    MODEL = "model"
    """An agent's `stack.model`."""
    TOOL = "tool"
    """The top-level `tool_stack`, or an agent's `stack.tool`."""


EVERY_SCOPE = frozenset(LayerScope)
AROUND_MODEL_CALLS = frozenset({LayerScope.ORG, LayerScope.TEAM, LayerScope.MODEL})


@dataclass(frozen=True, kw_only=True)
class CheckContext:
    """What a layer's `check` is given besides its options."""

    scope: LayerScope
    path: ConfigPath
    """The path of the layer's options."""
    errors: ConfigErrors
    models: Collection[str]
    """The names of the config's `models`, which may be patterns."""

    def error(self, option: str, cause: str) -> None:
        """Reports an error in one option. The cause must not quote the option's value."""
        self.errors.add((*self.path, option), cause)


@dataclass(frozen=True, kw_only=True)
class BuildContext:
    """What a layer's `build` is given besides its options."""

    scope: LayerScope
    clock: Clock
    folder: Path
    """The config's folder, which relative paths start from."""
    cache_store: MemoryCache | RedisCache
    ask_judge: Ask
    """Makes a model call at the expense of a call's team. It can't be used while layers are being built."""
    webhook_check: Callable[[str, Mapping[str, str]], Check]
    """Given a URL and headers, it returns a guardrail's check that asks that webhook."""

    # The gateway uses these layers outside the stack too, so it builds them beforehand.
    metrics: Metrics
    rate_limit: RateLimit
    budget: Budget
    tracer: Middleware | None


def always(options: Section) -> bool:
    """For `reads_request_late`, if the layer may do so whatever its options."""
    return True


def never(options: Section) -> bool:
    """For `reads_request_late`, if the layer is done with the request before the reply begins."""
    return False


def _no_check(options: Section, context: CheckContext) -> None:
    pass


def _no_secrets(options: Section) -> Iterable[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class LayerSpec(Generic[Options]):
    """All that the gateway knows about one built-in layer."""

    options: type[Options]
    """The keys that the layer takes, or `Section` itself if it takes none.

    The JSON Schema knows a section by the name of its class, so no other section may have that name.
    """

    build: Callable[[Options, BuildContext], Middleware | None]
    """Makes the layer for one listing, or returns None to add none.

    It runs at every load, perhaps in a thread, and for configs that are then refused, so it must open
    nothing. A `ValueError` is reported as an error in the config.
    """

    scopes: Collection[LayerScope]
    """The stacks that may list the layer."""

    once: bool = False
    """Whether it is an error to list the layer twice in one stack."""

    check: Callable[[Options, CheckContext], None] = _no_check
    """Reports what is wrong with the options, beyond what their types catch."""

    secrets: Callable[[Options], Iterable[str]] = _no_secrets
    """The credentials among the options, which the gateway keeps out of logs and replies."""

    reads_request_late: Callable[[Options], bool] = always
    """Whether the layer may read `ctx.request` after the reply has begun.

    If no layer of a team's chain does, a request's memory is freed while its reply streams.
    """

    implied_around_tools: bool = False
    """Whether the org's stack also applies the layer to tool calls, so that a tool stack needn't list it."""

    wrong_scope_error: str = ""
    """The error for a listing outside `scopes`, if the usual one would mislead."""
