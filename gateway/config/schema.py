"""Every key of the config. `Annotated` names the parser of a value's text."""

from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct, field
from msgspec.structs import asdict

from gateway.config import values
from gateway.config.values import Address
from middleware import units
from middleware.guardrails.scanner import parse_pattern
from middleware.store.cache import DEFAULT_SIZE
from middleware.store.redis.address import RedisAddress


def _checked(parse: Callable[[str], object]) -> Callable[[str], str]:
    """For text that the library parses later, when its place is no longer known."""

    def check(text: str) -> str:
        parse(text)
        return text

    return check


Name = Annotated[str, values.parse_name]
ModelName = Annotated[str, values.parse_model_name]
Count = Annotated[int, units.parse_positive_count]
Duration = Annotated[float, units.parse_duration]
Deadline = Annotated[float, units.parse_positive_duration]
Dollars = Annotated[Decimal, units.parse_price]
Rate = Annotated[str, _checked(units.parse_rate)]
TokenBudget = Annotated[str, _checked(units.parse_token_budget)]
Secrets = list[Annotated[str, values.parse_secret]]
Hashes = list[Annotated[bytes, values.parse_sha256]]
Size = Annotated[int, units.parse_size]
Headers = dict[Annotated[str, values.parse_header_name], Annotated[str, values.parse_header_value]]
Reference = Annotated[str, values.parse_reference]
ToolFlag = list[Annotated[str, values.parse_tool_pattern]]
StoreUrl = Annotated[Path | RedisAddress, values.parse_store]
Listen = Annotated[Address, values.parse_address]


class Section(Struct, kw_only=True):
    shorthand: ClassVar[str] = ""
    """The key that a single value in place of the mapping stands for."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


def given(section: Section, names: tuple[str, ...] = ()) -> dict[str, Any]:
    """Its keys, or those of `names`, that have a value."""
    fields = asdict(section)
    return {name: fields[name] for name in names or fields if fields[name] is not None}


class LayerEntry(Section, kw_only=True):
    """Written as `name`, or as `name: {options}`."""

    name: str
    options: Any = None


class RuleSection(Section, kw_only=True):
    name: Name = ""
    models: list[ModelName] | None = None
    per: Literal["session"] | None = None
    shadow: bool = False


class LimitRule(RuleSection, kw_only=True):
    requests: Rate | None = None
    concurrency: Count | None = None
    tokens: Rate | None = None
    input_tokens: Rate | None = None
    output_tokens: Rate | None = None
    total_tokens: Rate | None = None
    tool_calls: Rate | None = None


class BudgetRule(RuleSection, kw_only=True):
    enforce: Literal["estimate", "strict"] = "estimate"
    usd: Annotated[str, _checked(units.parse_usd_budget)] | None = None
    tokens: TokenBudget | None = None
    input_tokens: TokenBudget | None = None
    output_tokens: TokenBudget | None = None
    total_tokens: TokenBudget | None = None


class Scope(Section, kw_only=True):
    limits: list[LimitRule] = field(default_factory=list)
    budget: list[BudgetRule] = field(default_factory=list)


class Key(Scope, kw_only=True):
    secret: Secrets = field(default_factory=list)
    sha256: Hashes = field(default_factory=list)
    models: list[ModelName] | None = None


class Team(Scope, kw_only=True):
    keys: dict[Name, Key] = field(default_factory=dict)
    models: list[ModelName] | None = None
    agents: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)
    stack: list[LayerEntry] = field(default_factory=list)
    share: Annotated[float, values.parse_ratio] = 1


class AdminKey(Section, kw_only=True):
    role: Literal["admin", "approver", "viewer"]
    secret: Secrets = field(default_factory=list)
    sha256: Hashes = field(default_factory=list)


class Admin(Section, kw_only=True):
    listen: Listen = Address("127.0.0.1", 8081)
    key: Annotated[str, values.parse_optional_secret] = ""
    keys: dict[Name, AdminKey] = field(default_factory=dict)


class Provider(Section, kw_only=True):
    preset: str = ""
    region: Annotated[str, values.parse_region] = ""
    base_url: Annotated[SplitResult, values.parse_base_url] = urlsplit("")
    dialects: list[Literal["chat", "responses", "messages", "embeddings"]] = field(default_factory=list)
    api_key: list[Annotated[str, values.parse_optional_secret]] = field(default_factory=list)
    limits: list[LimitRule] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    headers: Headers = field(default_factory=dict)
    proxy: Annotated[SplitResult, values.parse_proxy] | None = None
    ca_file: Annotated[Path, values.parse_path] | None = None


class PriceSection(Section, kw_only=True):
    input: Dollars
    output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    web_search: Dollars | None = None


class Target(Section, kw_only=True):
    provider: str
    model: ModelName | None = None
    weight: Annotated[float, values.parse_ratio] = 1
    price: PriceSection | None = None


class Model(Section, kw_only=True):
    targets: list[Target]
    fallbacks: list[ModelName] = field(default_factory=list)
    price: PriceSection | None = None
    max_output_tokens: Count | None = None
    context_window: Count | None = None


class Breaker(Section, kw_only=True):
    failures: Count = 3
    cooldown: Deadline = 5


class RateLimitOptions(Section, kw_only=True):
    wait: Duration = 0
    queue: Count | None = None


class CacheOptions(Section, kw_only=True):
    ttl: Deadline | None = None
    models: list[ModelName] | None = None
    shared: bool = False
    max_entry: Size | None = None
    ignore_headers: list[Annotated[str, values.parse_header_pattern]] | None = None


class RetryOptions(Section, kw_only=True):
    attempts: Count | None = None
    backoff: Duration | None = None
    max_wait: Duration | None = None
    budget: Annotated[float, values.parse_ratio] | None = None


class TimeoutOptions(Section, kw_only=True):
    connect: Deadline | None = None
    first_event: Deadline | None = None
    idle: Deadline | None = None


class OtelOptions(Section, kw_only=True):
    shorthand = "endpoint"
    endpoint: Annotated[SplitResult, values.parse_http_url] = urlsplit("http://127.0.0.1:4318")
    headers: Headers = field(default_factory=dict)
    service_name: str = "scallion"
    sample: Annotated[float, values.parse_ratio] = 1
    content: bool = False


class Webhook(Section, kw_only=True):
    shorthand = "url"
    url: Annotated[SplitResult, values.parse_http_url]
    headers: Headers = field(default_factory=dict)


class GuardrailOptions(Section, kw_only=True):
    shorthand = "check"
    check: Annotated[str, values.parse_check]
    name: Name | None = None
    at: list[Literal["input", "output", "tool_call", "tool_result"]] | None = None
    action: Literal["block", "redact", "require_approval"] = "block"
    stream: Literal["buffer", "window", "observe"] = "buffer"
    window: Count | None = None
    roles: list[Literal["system", "user", "assistant", "tool"]] | None = None
    timeout: Deadline | None = None
    on_failure: Literal["block", "allow"] | None = None

    # Each of these is for some checks alone.
    patterns: list[Annotated[str, parse_pattern]] | None = None
    kinds: list[str] | None = None
    replacement: str | None = None
    url: Annotated[SplitResult, values.parse_http_url] | None = None
    headers: Headers | None = None
    model: ModelName | None = None
    instructions: str | None = None
    options: dict[Name, Any] | None = None


class PolicyRule(Section, kw_only=True):
    effect: Literal["allow", "deny", "require_approval"]
    team: list[str] | None = None
    agent: list[str] | None = None
    tool: list[str] | None = None
    arguments: dict[Annotated[str, str], Any] | None = None
    name: Name | None = None
    reason: str | None = None


class Approvals(Section, kw_only=True):
    expires: Deadline = 86_400
    wait: Duration = 4
    webhook: Webhook | None = None


BUILT_IN_LAYERS: dict[str, type[Section]] = {
    "metrics": Section,
    "team": Section,
    "rate_limit": RateLimitOptions,
    "budget": Section,
    "cache": CacheOptions,
    "retry": RetryOptions,
    "timeout": TimeoutOptions,
    "guardrail": GuardrailOptions,
    "tracing": Section,
    "otel": OtelOptions,
    "lint": Section,
}


def _default_stack() -> list[LayerEntry]:
    names = ("metrics", "team", "rate_limit", "budget", "retry", "timeout")
    return [LayerEntry(name=name, options=BUILT_IN_LAYERS[name]()) for name in names]


class Tool(Section, kw_only=True):
    http: Annotated[SplitResult, values.parse_http_url] | None = None
    python: Reference | None = None
    mcp: list[str] | None = None
    agent: str | None = None
    description: str | None = None
    parameters: Any = None
    headers: Headers = field(default_factory=dict)
    env: dict[Name, str] = field(default_factory=dict)
    idempotent: ToolFlag = field(default_factory=list)
    cacheable: ToolFlag = field(default_factory=list)
    timeout: Deadline | None = None
    concurrency: Count | None = None
    max_output: Count | None = None


def is_url(text: str) -> bool:
    return "://" in text


class Instructions(Section, kw_only=True):
    shorthand = "text"
    text: str | None = None
    file: Annotated[Path, values.parse_path] | None = None
    python: Reference | None = None


class Voice(Section, kw_only=True):
    shorthand = "tone"
    tone: str = ""
    examples: list[str] = field(default_factory=list)


class Condition(Section, kw_only=True):
    steps: Count | None = None
    tokens: Count | None = None
    usd: Dollars | None = None
    time: Deadline | None = None
    tool_called: list[str] | None = None
    reply_matches: Annotated[str, values.parse_regex] | None = None
    repeats: Count | None = None


class Conditions(Condition, kw_only=True):
    all: list[Condition] | None = None


class Retrieval(Section, kw_only=True):
    shorthand = "folder"
    folder: Annotated[Path, values.parse_path] | None = None
    python: Reference | None = None
    passages: Count = 4


class Switch(Section, kw_only=True):
    """Written as true, false or its options."""

    shorthand = "enabled"
    enabled: bool = True
    model: ModelName | None = None


class Summarize(Switch, kw_only=True):
    instructions: str | None = None


class Compaction(Switch, kw_only=True):
    at: Annotated[float, values.parse_ratio] | None = None


class AgentStack(Section, kw_only=True):
    turn: list[LayerEntry] = field(default_factory=list)
    step: list[LayerEntry] = field(default_factory=list)
    model: list[LayerEntry] = field(default_factory=list)
    tool: list[LayerEntry] = field(default_factory=list)


class Agent(Section, kw_only=True):
    model: ModelName
    description: str = ""
    instructions: Instructions = field(default_factory=Instructions)
    voice: Voice = field(default_factory=Voice)
    tools: list[str] = field(default_factory=list)
    settings: dict[Name, Any] = field(default_factory=dict)
    dialect: Literal["chat", "responses", "messages"] | None = None
    stop_when: Conditions = field(default_factory=Conditions)
    max_steps: Count | None = None
    max_parallel_tools: Count | None = None
    max_depth: Annotated[int, values.parse_depth] | None = None
    retrieval: Retrieval | None = None
    memory: bool = False
    questions: bool = False
    summarize: Summarize = field(default_factory=lambda: Summarize(enabled=False))
    compaction: Compaction = field(default_factory=Compaction)
    on_event: Reference | None = None
    before_step: Reference | None = None
    prepare_step: Reference | None = None
    after_step: Reference | None = None
    stack: AgentStack = field(default_factory=AgentStack)
    guardrails: list[GuardrailOptions] = field(default_factory=list)
    policy: list[PolicyRule] = field(default_factory=list)


class Stores(Section, kw_only=True):
    shorthand = "ledger"
    ledger: StoreUrl = Path("scallion.db")
    cache: Annotated[Path | RedisAddress, values.parse_cache_store] | None = None
    sessions: StoreUrl | None = None


class Config(Section, kw_only=True):
    providers: dict[Name, Provider]
    models: dict[ModelName, Model]
    teams: dict[Name, Team]
    breaker: Breaker = field(default_factory=Breaker)
    org: Scope = field(default_factory=Scope)
    stack: list[LayerEntry] = field(default_factory=_default_stack)
    tools: dict[Annotated[str, values.parse_tool_name], Tool] = field(default_factory=dict)
    tool_stack: list[LayerEntry] = field(default_factory=list)
    agents: dict[Name, Agent] = field(default_factory=dict)
    policy: list[PolicyRule] = field(default_factory=list)
    approvals: Approvals = field(default_factory=Approvals)
    session_retention: Deadline = 30 * 86_400

    listen: Listen = Address("127.0.0.1", 8080)
    admin: Admin = field(default_factory=Admin)
    store: Stores = field(default_factory=Stores)
    cache_size: Size = units.parse_size(DEFAULT_SIZE)
    on_store_failure: Literal["refuse", "allow"] = "refuse"
    lease: Deadline = 60
    workers: Count = 1
    max_body: Size = 32 * 2**20
    read_timeout: Deadline = 10
    write_timeout: Deadline = 60
    max_calls: Count = 20_000
    max_buffered: Size = 2**30
    drain: Duration = 600
    drain_delay: Duration = 3
    access_log: bool = True
