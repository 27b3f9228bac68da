"""Which of a Redis server's settings could lose the ledger."""

from collections.abc import Iterator, Mapping
from typing import Any


def risks(settings: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each risk in what `RedisClient.settings` found."""
    if "maxmemory_policy" not in settings:
        yield "it doesn't answer INFO, so its eviction and persistence settings are unchecked"
        return
    policy = str(settings["maxmemory_policy"])
    if policy.startswith("allkeys"):
        yield f"its maxmemory-policy, {policy}, can evict any key; use noeviction or a volatile-* policy"
    if not settings.get("aof_enabled"):
        loss = "all of it" if settings.get("save") == "" else "all since its last snapshot"
        yield f"its persistence is too weak, and a restart loses {loss}; set `appendonly yes`"
