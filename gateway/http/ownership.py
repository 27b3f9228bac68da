"""Keeps what a provider stores for one team out of the others' reach, though all share one provider key."""

from collections.abc import Sequence

from gateway.dialects.base import Reference, invalid
from middleware import Refusal
from middleware.store import StoreError
from middleware.store.owners import Owners, Ownership

_MAX_REFERENCES = 10_000


async def require_own(owners: Owners, references: Sequence[Reference], team: str, provider: str) -> None:
    if len(references) > _MAX_REFERENCES:
        raise invalid(f"The request refers to more than {_MAX_REFERENCES:,} stored objects.")
    known = await _read(owners, [reference.id for reference in references])
    at_provider = {name for name, _, holder in known if holder == provider}
    for name, must_be_known in references:
        if (name, team, provider) not in known and (must_be_known or name in at_provider):
            raise _not_found(name, f" at the provider `{provider}`")


async def provider_of(owners: Owners, name: str, team: str) -> str:
    for _, owner, provider in await _read(owners, [name]):
        if owner == team:
            return provider
    raise _not_found(name, "")


async def _read(owners: Owners, names: list[str]) -> set[Ownership]:
    try:
        return await owners.of(names)
    except StoreError:
        raise Refusal(
            "The gateway can't read its store just now.", code="store_unavailable", retry_after=1
        ) from None


def _not_found(name: str, where: str) -> Refusal:
    """The same for another team's object as for one that never was."""
    return Refusal(f"Your team made no `{name[:100]}`{where} through this gateway.", code="not_found")
