"""The `cache` layer, which answers a repeated model call or tool call from the cache store."""

from typing import Annotated

from gateway.config.fields import ModelName, PositiveDuration, Section, Size, given_values
from gateway.config.layers.spec import (
    AROUND_MODEL_CALLS,
    BuildContext,
    CheckContext,
    LayerScope,
    LayerSpec,
    never,
)
from gateway.config.model_names import check_model_filter
from gateway.config.values import parse_header_pattern
from middleware.layers import Cache


class CacheOptions(Section, kw_only=True):
    """The arguments of `Cache`."""

    ttl: PositiveDuration | None = None
    models: list[ModelName] | None = None
    shared: bool = False
    max_entry: Size | None = None
    ignore_headers: list[Annotated[str, parse_header_pattern]] | None = None


def _build(options: CacheOptions, context: BuildContext) -> Cache:
    return Cache(context.cache_store, **given_values(options), clock=context.clock)


def _check(options: CacheOptions, context: CheckContext) -> None:
    """`models` is checked only in the stacks that proxied calls pass through."""
    if context.scope in (LayerScope.ORG, LayerScope.TEAM):
        check_model_filter(options.models, (*context.path, "models"), context.models, context.errors)


SPEC = LayerSpec(
    options=CacheOptions,
    build=_build,
    scopes=AROUND_MODEL_CALLS | {LayerScope.TOOL},
    check=_check,
    reads_request_late=never,
)
