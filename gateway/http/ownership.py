"""Keeps what a provider stores for one team out of the others' reach, though all share one provider key."""

from gateway.dialects.base import Reach
from middleware import Refusal
from middleware.errors import invalid
from middleware.store.base import Owners

_MAX_REFERENCES = 10_000
_LONGEST_ID = 1_024
"""No provider makes a longer one, so the store isn't asked about it."""


async def require_own(owners: Owners, reach: Reach, team: str, provider: str) -> None:
    names = {*reach.own_objects, *reach.other_objects}
    if len(names) > _MAX_REFERENCES:
        raise invalid(f"The request refers to more than {_MAX_REFERENCES:,} stored objects.")
    known = await owners.of({name for name in names if len(name) <= _LONGEST_ID})
    at_provider = {name for name, _, holder in known if holder == provider}
    for name in (*reach.own_objects, *at_provider):
        if (name, team, provider) not in known:
            raise _not_found(name, f" at the provider `{provider}`")


async def provider_of(owners: Owners, name: str, team: str) -> str:
    for _, owner, provider in await owners.of([name]):
        if owner == team:
            return provider
    raise _not_found(name, "")


def _not_found(name: str, where: str) -> Refusal:
    """The same for another team's object as for one that never was."""
    return Refusal(f"Your team made no `{name[:100]}`{where} through this gateway.", code="not_found")
