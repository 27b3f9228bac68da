"""What the layers around one turn, model call or tool call share. Mutate a context; never replace it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace
from multidict import CIMultiDict

from middleware.errors import Failure
from middleware.events import Event, Pending, ReasoningEvent, Spent, Status, TextEvent, TurnResult
from middleware.identity import ANONYMOUS, Identity
from middleware.messages import Message, Part, Reasoning, Text, ToolResult
from middleware.request import EMPTY_REQUEST, Request
from middleware.sink import Sink
from middleware.tools import Tool
from middleware.transcript import Transcript
from middleware.usage import NANO, NO_USAGE, Price, Usage

if TYPE_CHECKING:
    from middleware.guardrails.text_locator import TextLocator
    from middleware.limits.rules import Limit

BYTES_PER_TOKEN = 4
DEFAULT_OUTPUT_CEILING = 32_000

State = TypeVar("State")
Kind = TypeVar("Kind", bound="Context")
Fields = ParamSpec("Fields")


class Context(Struct, kw_only=True, eq=False):
    team: str = ""
    key: str = ""
    """The key's name, never its secret."""
    session: str = ""
    model: str = ""
    request_id: str = ""
    sink: Sink = field(default_factory=Sink)
    cache: str = ""
    """Where a cache runs: `hit`, `miss` or `coalesced`."""
    saved: tuple[int, int] = (0, 0)
    """The tokens and nano-dollars that a cache spared."""
    reusable: bool = True
    """Set it to False to keep the result out of a cache."""
    _identity: Identity = ANONYMOUS
    _state: dict[type, Any] | None = None

    @classmethod
    def of(
        cls: Callable[Fields, Kind], identity: Identity, *args: Fields.args, **fields: Fields.kwargs
    ) -> Kind:
        """A context for a call that is made on behalf of `identity`, which gives its `team` and `key`."""
        context = cls(*args, **fields)
        context.identity = identity
        return context

    @property
    def identity(self) -> Identity:
        """Who is calling. It follows `team` and `key`, which a program or a layer may set."""
        identity = self._identity
        if identity.team != self.team or identity.key != self.key:
            identity = replace(identity, team=self.team, key=self.key)
            self._identity = identity
        return identity

    @identity.setter
    def identity(self, identity: Identity) -> None:
        self._identity = identity
        self.team = identity.team
        self.key = identity.key

    def state(self, kind: type[State]) -> State:
        """This call's own instance of `kind`, made without arguments on first use."""
        if self._state is None:
            self._state = {}
        if kind not in self._state:
            self._state[kind] = kind()
        instance: State = self._state[kind]
        return instance

    def checkpoint(self) -> Any:
        """Remember what layers may edit, so that a repeat starts from the same input."""
        return self.model

    def restore(self, saved: Any) -> None:
        self.model = saved

    def __repr__(self) -> str:
        # Prompts and arguments stay out of whatever prints a context.
        return f"<{type(self).__name__} team={self.team!r} model={self.model!r} id={self.request_id!r}>"


class Passage(Struct, frozen=True, omit_defaults=True):
    text: str
    source: str = ""


class Step(Struct):
    """What the layers inside a turn's loop return: one reply, and the results of its calls."""

    message: Message
    results: Sequence[ToolResult] = ()
    pending: tuple[Pending, ...] = ()
    final: bool = False
    """Whether the model is done."""
    stop_reason: str = ""
    """Set it to stop the turn."""


class TurnState(Struct, kw_only=True, eq=False):
    """What the runner and the built-in layers share about one turn."""

    host: Any = None
    call_model: Callable[["Turn"], Awaitable[Message]] | None = None
    transcript: Transcript = field(default_factory=Transcript)
    attachments: tuple[Part, ...] = ()
    answers: Mapping[str, str] = field(default_factory=dict)
    begun: bool = False
    """Whether its input is in the transcript."""
    replaying: bool = False
    resumed: bool = False
    approvals: list[str] = field(default_factory=list)
    """The ids of those that its tool calls have waited for."""
    held_input: str = ""
    """The id of the approval that its input waits for."""
    held: str = ""
    """Why this step's reply needs approval. Until then it is shown to nobody."""
    held_calls: tuple[tuple[str, Any, str], ...] = ()
    """Calls of this step's reply that need approval: the tool, the arguments and why."""
    view: Sequence[Message] = ()
    """`messages` as the transcript gave them, before any user's layer."""
    judging: bool = False
    recap: bool = False
    """Whether it is a call on the side that only retells its parent's transcript."""
    began_at: int = 0
    depth_left: int = 0
    context_tokens: int = 0
    spending_limit: Callable[["Turn"], str] | None = None
    task: asyncio.Task[Any] | None = None
    cancel_asked: bool = False
    failure: Failure | None = None
    outcome: TurnResult | None = None


class Turn(Context, kw_only=True):
    """One input to an agent, through to its answer."""

    agent: str = ""
    user: str = ""
    input: str = ""
    instructions: str = ""
    tools: dict[str, Tool] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    retrieved: list[Passage] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    """What the model is shown in this step."""
    step: int = 0
    spent: Spent = Spent()
    parent: "Turn | None" = None
    stream: bool = False
    """Whether anyone listens to its events."""
    run: TurnState = field(default_factory=TurnState)
    """For the runner and the built-in layers alone."""

    @property
    def can_pause(self) -> bool:
        return self.run.transcript.log is not None

    def instruct(self, text: str) -> None:
        """Adds a paragraph to the instructions."""
        if text:
            self.instructions = f"{self.instructions}\n\n{text}" if self.instructions else text

    def emit(self, event: Event) -> None:
        if self.stream:
            self.sink.write(event)

    def emit_whole(self, reply: Message) -> None:
        for part in reply.parts:
            if isinstance(part, Text | Reasoning) and part.text:
                self.emit((TextEvent if isinstance(part, Text) else ReasoningEvent)(part.text))

    async def ask(self, instructions: str, text: str, model: str = "") -> str:
        """A model call on the side, with no tools and no history. The turn pays for it."""
        return await self._aside(instructions, text, model, recap=False)

    async def retell(self, instructions: str, text: str, model: str = "") -> str:
        """For the built-in layers: `ask`, about a text that is made from the transcript alone."""
        return await self._aside(instructions, text, model, recap=True)

    async def _aside(self, instructions: str, text: str, model: str, recap: bool) -> str:
        assert self.run.call_model is not None
        aside = Turn.of(
            self.identity,
            session=self.session,
            request_id=self.request_id,
            model=model or self.model,
            instructions=instructions,
            messages=[Message.user(text)],
            parent=self,
            run=TurnState(recap=recap),
        )
        return (await self.run.call_model(aside)).text

    def charge(self, usage: Usage, cost: int) -> None:
        if usage is not NO_USAGE:
            self.spent = self.spent.plus(usage, cost)
            if self.parent is not None:
                self.parent.charge(usage, cost)

    def overspent(self) -> str:
        """The condition on spend that this turn, or one above it, has reached."""
        own = self.run.spending_limit(self) if self.run.spending_limit else ""
        return own or (self.parent.overspent() if self.parent else "")

    def cancel(self, failure: Failure | None = None) -> None:
        """With a failure, the turn ends with that."""
        if not self.run.cancel_asked:
            self.run.cancel_asked = True
            if self.run.task is not None:
                self.run.failure = failure
                self.run.task.cancel()

    def result(self, status: Status, stop_reason: str, pending: tuple[Pending, ...] = ()) -> TurnResult:
        reply = self.run.transcript.last_reply() if self.run.begun else None
        return TurnResult(self.session, status, reply.text if reply else "", stop_reason, self.spent, pending)

    def checkpoint(self) -> Any:
        return self.model, self.input, self.instructions, self.tools.copy(), self.settings.copy()

    def restore(self, saved: Any) -> None:
        self.model, self.input, self.instructions, self.tools, self.settings = saved


class ToolCallState(Struct, kw_only=True, eq=False):
    """What the runner and the built-in layers share about one tool call."""

    host: Any = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    approval_key: str = ""
    """What its approvals are bound to."""
    held: str = ""
    """Why it needs approval, if that was found in the reply that made it."""
    awaited: tuple[str, ...] = ()
    """The points at which it has waited for an approval before."""
    began: bool = False
    """Whether a tool that is not idempotent has been set going."""
    altered: bool = False
    """Whether a guardrail or an approver has changed its result."""
    note: str = ""
    """For whoever reads its result."""
    cache_scope: tuple[str, ...] = ()
    not_run: Failure | None = None
    """Why the call is not fit to run, if only the observers get to see it."""


class ToolCall(Context, kw_only=True):
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    idempotent: bool = False
    cacheable: bool = False
    id: str = ""
    """The model's."""
    idempotency_key: str = ""
    """The same for every attempt, also after a crash."""
    agent: str = ""
    user: str = ""
    turn: Turn | None = None
    """None for a call from outside, as on /mcp."""
    run: ToolCallState = field(default_factory=ToolCallState)
    """For the runner and the built-in layers alone."""

    def checkpoint(self) -> Any:
        return self.tool, deepcopy(self.arguments)

    def restore(self, saved: Any) -> None:
        self.tool, self.arguments = saved


class Estimate(Struct, frozen=True, gc=False):
    """What is known of a call's size before it runs."""

    input_tokens: int
    most_output_tokens: int
    capped: bool
    """Whether the caller set that maximum. If not, it is the model's ceiling."""


class Correctable(Protocol):
    def correct(self, prompt: Usage) -> None: ...


class ModelCall(Context, kw_only=True):
    dialect: str = ""
    stream: bool = False
    request: Request = EMPTY_REQUEST
    headers: CIMultiDict[str] = field(default_factory=CIMultiDict)
    provider: str = ""
    price: Price | None = None
    input_tokens: int | None = None
    output_cap: int | None = None

    usage: Usage = NO_USAGE
    """Over all attempts, as are `cost` and the part of it that was estimated, in nano-dollars."""
    cost: int = 0
    estimated_cost: int = 0
    attempts: tuple[tuple[str, str], ...] = ()
    """The provider and the outcome of each."""
    handovers: tuple[tuple[int, str, Usage, int], ...] = ()
    """On leaving a provider that has charged: the attempts, that provider, the usage and the cost so far."""
    connect_seconds: float = 10
    upstream_ns: int = 0
    """From the start of the first attempt to the end of the last."""
    waited_ns: int = 0
    """In a queue for a limit."""
    status: int = 200

    claims: tuple["Limit", ...] = ()
    booked: bool = True
    """False for a stand-in that only draws on rates: no crash makes it anyone's spend."""
    shadow_refusals: tuple[str, ...] = ()
    hold: Correctable | None = None

    turn: Turn | None = None
    """The hosted turn that makes this call."""
    once_vetted: list[Callable[[], Awaitable[None]]] | None = None
    """While a guardrail is yet to see the reply: what must wait until it has let that pass unchanged."""

    @property
    def usd(self) -> float:
        return self.cost / NANO

    @property
    def judging(self) -> bool:
        """Whether a guardrail makes this call, to have a model judge another."""
        return self.turn is not None and self.turn.run.judging

    def text_locator(self) -> "TextLocator | None":
        """For a host that knows where its dialects keep their texts."""
        return None

    def follow_edits(self) -> None:
        """For a host that derives `price` and other fields from `model` and `request`: do so again."""

    def destination(self) -> tuple[str, ...] | None:
        """What decides the answer besides the request and its headers. None if no two calls are equal."""
        return self.dialect, self.model

    def _is_for_its_team_alone(self) -> bool:
        """Whether its reply may name things at the provider that no other team may use."""
        return False

    def estimate(self) -> Estimate:
        size = self.input_tokens
        if size is None:
            size = tokens_in(len(self.request.body))
        if self.output_cap is None:
            return Estimate(size, DEFAULT_OUTPUT_CEILING, capped=False)
        return Estimate(size, self.output_cap, capped=True)

    def charge(self, reported: Usage, estimated: Usage = NO_USAGE) -> None:
        """For the terminal to call once for each attempt that a provider began to serve."""
        usage = reported if estimated is NO_USAGE else reported + estimated
        self.usage = usage if self.usage is NO_USAGE else self.usage + usage
        if self.price is not None:
            cost = self.price.cost(usage)
            self.cost += cost
            if usage is not reported:
                self.estimated_cost += cost - self.price.cost(reported)

    def checkpoint(self) -> Any:
        return self.model, self.request, self.headers.copy()

    def restore(self, saved: Any) -> None:
        self.model, self.request, self.headers = saved


def tokens_in(text_bytes: int) -> int:
    return -(-text_bytes // BYTES_PER_TOKEN)
