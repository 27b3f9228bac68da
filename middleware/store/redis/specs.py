"""Counters as `admission.lua` knows them. The ones in this process only show what Redis last said."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import msgspec

from middleware.clock import DAY
from middleware.limits.counters import Account, Bucket, Counter, Slots, TokenBucket
from middleware.limits.plan import Plan
from middleware.units import SECONDS_IN

_SLOTS, _CALLS, _TOKENS, _ACCOUNT, _SESSION_ACCOUNT = range(5)
_LARGEST = 2**62
_encode = msgspec.msgpack.Encoder().encode


class BucketSpec(NamedTuple):
    name: str
    amount: int
    scale: int
    """The period in milliseconds."""
    by_session: bool
    layered: bool


class PlanSpec:
    __slots__ = ("counters", "packed", "slots", "calls", "tokens", "accounts", "sessions")

    def __init__(self, plan: Plan) -> None:
        self.counters: list[Counter] = [*plan.slots, *plan.calls, *plan.metered]
        self.packed = msgspec.Raw(pack(specs_of(self.counters)))
        self.slots: list[str] = [counter.spec[1] for counter in plan.slots]
        self.calls = [_bucket_spec(counter.spec) for counter in plan.calls]
        self.tokens = [_bucket_spec(counter.spec) for counter in plan.tokens]
        self.accounts: list[str] = [counter.spec[1] for counter in plan.accounts]
        self.sessions = {account.session_entry(): account.measure for account in plan.session_accounts()}


def pack(value: Any) -> bytes:
    """A layer can put anything in a context, and a batch that can't be sent would stop all after it."""
    try:
        return _encode(value)
    except (OverflowError, UnicodeEncodeError):
        return _encode(_tamed(value))


def _tamed(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return _tamed(msgspec.structs.astuple(value))
    if isinstance(value, dict):
        return {_tamed(key): _tamed(item) for key, item in value.items()}
    if isinstance(value, tuple | list | set):
        return tuple(map(_tamed, value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return max(min(value, _LARGEST), -_LARGEST) if type(value) is int else value


def spec_of(plan: Plan) -> PlanSpec:
    spec: PlanSpec = plan.spec or PlanSpec(plan)
    plan.spec = spec
    return spec


def specs_of(counters: Iterable[Counter]) -> list[tuple[Any, ...]]:
    """A name has neither the rule's amount nor its own name, so that replicas agree while one is edited."""
    taken: set[str] = set()
    specs = []
    for counter in counters:
        if counter.spec is None:
            limit = counter.limit
            stem = f"{limit.kind} {limit.stored_name}\n{counter.holder}\n{'shadow' * limit.rule.shadow}"
            # Rules that differ in nothing else are told apart by their order.
            named = (_spec(counter, f"{stem}{number}") for number in count(1))
            counter.spec = next(spec for spec in named if spec[1] not in taken)
        taken.add(counter.spec[1])
        specs.append(counter.spec)
    return specs


def show(counters: Sequence[Counter], numbers: Sequence[float], now: int) -> None:
    """Sets the counters to where Redis says that they stand."""
    pairs = iter(numbers)
    for counter, first, second in zip(counters, pairs, pairs, strict=True):
        if type(counter) is Slots:
            counter.free = counter.amount - int(first)
        elif type(counter) is Account:
            counter.held, counter.spent = int(first), int(second)
        else:
            bucket: Bucket = counter  # type: ignore[assignment]
            bucket.level, bucket.refilled_at = bucket.capacity - int(first) * (DAY // bucket.spec[5]), now


def scope_of(team: str | None, key: str | None) -> str:
    return "org" if team is None else f"team\n{team}" if key is None else f"key\n{team}\n{key}"


def _spec(counter: Counter, name: str) -> tuple[Any, ...]:
    limit, rule = counter.limit, counter.limit.rule
    common = (float(counter.amount), rule.shadow, limit.depth)
    if isinstance(counter, Bucket):
        kind = _TOKENS if isinstance(counter, TokenBucket) else _CALLS
        return kind, name, *common, SECONDS_IN[limit.period] * 1000, bool(counter.holder)
    if not isinstance(counter, Account):
        return _SLOTS, name, *common
    days = counter.days
    if counter.holder:
        return _SESSION_ACCOUNT, f"{name} {days.stop}", *common, counter.session_entry(), limit.measure
    scope = scope_of(rule.team or None, rule.key or None)
    return (
        _ACCOUNT,
        f"{name} {days.stop}",
        *common,
        scope,
        days.start,
        days.stop,
        limit.measure,
        [*rule.models],
    )


def _bucket_spec(spec: tuple[Any, ...]) -> BucketSpec:
    return BucketSpec(spec[1], int(spec[2]), spec[5], spec[6], spec[0] == _TOKENS)
