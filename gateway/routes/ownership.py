"""Keeps what a provider stores for one team out of the others' reach, though all share one provider key."""

from collections import defaultdict

from gateway.dialects.base import ResourceRefs
from gateway.providers.provider import Provider
from gateway.proxy.call import ProxiedCall
from middleware import Refusal
from middleware.errors import invalid
from middleware.store.base import Owners

_MAX_REFERENCES = 10_000
_LONGEST_ID = 1_024
"""No provider makes a longer one, so the store isn't asked about it."""


async def bind_to_holders(owners: Owners, resource_refs: ResourceRefs, call: ProxiedCall) -> None:
    """Refuses what is not the team's own, and has the call go where that is."""
    assert call.targets is not None
    accounts = {target.provider for target in call.targets.direct}
    if not accounts:  # a translation passes on no id
        return
    names = {*resource_refs.own_objects, *resource_refs.other_objects}
    if len(names) > _MAX_REFERENCES:
        raise invalid(f"The request refers to more than {_MAX_REFERENCES:,} stored objects.")
    providers = dict.fromkeys(target.provider.name for target in call.targets.direct)
    own: dict[str, set[Provider]] = defaultdict(set)
    others = []
    for name, team, holder in await owners.of({name for name in names if len(name) <= _LONGEST_ID}):
        if (account := call.router.account_of(holder)) is not None and account in accounts:
            if team == call.team:
                own[name].add(account)
            else:
                others.append((name, account))
    where = f" at the provider `{'` or `'.join(providers)}`"
    for name, account in others:
        if not any(each.name == account.name for each in own[name]):
            raise _not_found(name, where)
    for name in resource_refs.own_objects:
        if not (accounts := accounts & own[name]):
            raise _not_found(name, where)
    call.bound_to = accounts if resource_refs.own_objects else ()
    call.holders = {name: own[name] for name in resource_refs.other_objects if own[name]}


async def holder_of(owners: Owners, name: str, team: str) -> str:
    for _, owner, provider in await owners.of([name]):
        if owner == team:
            return provider
    raise _not_found(name, "")


def _not_found(name: str, where: str) -> Refusal:
    """The same for another team's object as for one that never was."""
    return Refusal(f"Your team made no `{name[:100]}`{where} through this gateway.", code="not_found")
