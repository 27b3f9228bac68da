"""Describes counters to `lua/admission.lua`, and mirrors what it says of them.

The real counters are in Redis. A spec is sent as an array, so the order of its fields is the Lua's too.
A counter's name has neither its rule's amount nor the rule's own name, so that replicas agree on it while
a rule is being edited. The names are stored.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Final, NamedTuple

import msgspec

from middleware.clock import DAY
from middleware.limits.counters import Account, Bucket, Counter, SessionKey, Slots, TokenBucket
from middleware.limits.plan import Plan
from middleware.store.redis.packing import pack
from middleware.units import SECONDS_IN

# The kinds of counter.
_SLOTS: Final = 0
_CALL_BUCKET: Final = 1
_TOKEN_BUCKET: Final = 2
_ACCOUNT: Final = 3
_SESSION_ACCOUNT: Final = 4


class _SlotsSpec(NamedTuple):
    """The other specs begin with these same fields."""

    kind: int
    name: str
    amount: float
    shadow: bool
    depth: int


class _BucketSpec(NamedTuple):
    kind: int
    name: str
    amount: float
    shadow: bool
    depth: int
    period_ms: int
    by_session: bool


class _AccountSpec(NamedTuple):
    kind: int
    name: str
    amount: float
    shadow: bool
    depth: int
    scope: str
    first_day: int
    end_day: int
    measure: int
    models: list[str]


class _SessionAccountSpec(NamedTuple):
    kind: int
    name: str
    amount: float
    shadow: bool
    depth: int
    session_key: SessionKey
    measure: int


CounterSpec = _SlotsSpec | _BucketSpec | _AccountSpec | _SessionAccountSpec


class BucketRef(NamedTuple):
    """Names a bucket in a refund or a take. It is the arguments of the Lua's `open_bucket`."""

    name: str
    amount: int
    scale: int
    """The period in milliseconds, by which the bucket's numbers are scaled."""
    by_session: bool
    keeps_debts: bool


class PlanSpec:
    """All that the calls of one plan send of it, worked out once."""

    __slots__ = ("counters", "packed", "slots", "call_buckets", "token_buckets", "accounts", "sessions")

    def __init__(self, plan: Plan) -> None:
        self.counters: list[Counter] = [*plan.slots, *plan.call_buckets, *plan.metered]
        """In the order that the Lua knows them: those that a call takes one from come first."""
        self.packed = msgspec.Raw(pack(specs_of(self.counters)))
        self.slots: list[str] = [counter.spec.name for counter in plan.slots]
        self.call_buckets = [_bucket_ref(counter.spec) for counter in plan.call_buckets]
        self.token_buckets = [_bucket_ref(counter.spec) for counter in plan.token_buckets]
        self.accounts: list[str] = [counter.spec.name for counter in plan.accounts]
        self.sessions = {account.session_key(): account.measure for account in plan.session_accounts()}
        """The measure of each row of a session's spend that the calls add to."""


def spec_of(plan: Plan) -> PlanSpec:
    """The plan's spec, which is cached on the plan."""
    spec: PlanSpec | None = plan.spec
    if spec is None:
        spec = PlanSpec(plan)
        plan.spec = spec
    return spec


def specs_of(counters: Iterable[Counter]) -> list[CounterSpec]:
    """The spec of each counter, which is cached on the counter. No two of these get the same name."""
    names: set[str] = set()
    specs = []
    for counter in counters:
        if counter.spec is None:
            counter.spec = _new_spec(counter, names)
        names.add(counter.spec.name)
        specs.append(counter.spec)
    return specs


def update_amount(counter: Counter) -> None:
    """Brings a counter's cached spec up to date with a new amount. Its name stays."""
    if counter.spec is not None:
        counter.spec = counter.spec._replace(amount=float(counter.amount))


def mirror(counters: Sequence[Counter], readings: Sequence[float], now: int) -> None:
    """Sets this process's counters to what Redis says of them.

    `readings` has two numbers for each: what is used, and what is spent. For a bucket, the first is its
    deficit. Only an account has the second.
    """
    numbers = iter(readings)
    for counter, used, spent in zip(counters, numbers, numbers, strict=True):
        if type(counter) is Slots:
            counter.free = counter.amount - int(used)
        elif type(counter) is Account:
            counter.held = int(used)
            counter.spent = int(spent)
        else:
            bucket: Bucket = counter  # type: ignore[assignment]
            # Redis scales a bucket by its period in milliseconds, and `Bucket` by a day in nanoseconds.
            bucket.level = bucket.capacity - int(used) * (DAY // bucket.spec.period_ms)
            bucket.refilled_at = now


def scope_of(team: str | None, key: str | None) -> str:
    """The name under which Redis sums the usage of the org, a team or a key."""
    if team is None:
        return "org"
    if key is None:
        return f"team\n{team}"
    return f"key\n{team}\n{key}"


def _new_spec(counter: Counter, taken_names: set[str]) -> CounterSpec:
    limit = counter.limit
    shadow = "shadow" if limit.rule.shadow else ""
    stem = f"{limit.kind} {limit.stored_name}\n{counter.partition}\n{shadow}"
    # Rules that differ in nothing else are told apart by their order.
    candidates = (_spec_named(counter, f"{stem}{number}") for number in count(1))
    return next(spec for spec in candidates if spec.name not in taken_names)


def _spec_named(counter: Counter, name: str) -> CounterSpec:
    limit = counter.limit
    rule = limit.rule
    common = (float(counter.amount), rule.shadow, limit.depth)
    if isinstance(counter, Bucket):
        kind = _TOKEN_BUCKET if isinstance(counter, TokenBucket) else _CALL_BUCKET
        period_ms = SECONDS_IN[limit.period] * 1000
        return _BucketSpec(kind, name, *common, period_ms, bool(counter.partition))
    if not isinstance(counter, Account):
        return _SlotsSpec(_SLOTS, name, *common)

    days = counter.days
    name = f"{name} {days.stop}"  # each period has its own account
    if counter.partition:
        return _SessionAccountSpec(_SESSION_ACCOUNT, name, *common, counter.session_key(), limit.measure)
    scope = scope_of(rule.team or None, rule.key or None)
    return _AccountSpec(_ACCOUNT, name, *common, scope, days.start, days.stop, limit.measure, [*rule.models])


def _bucket_ref(spec: _BucketSpec) -> BucketRef:
    return BucketRef(spec.name, int(spec.amount), spec.period_ms, spec.by_session, spec.kind == _TOKEN_BUCKET)
