"""What the layers around one turn, model call or tool call share. Mutate a context; never replace it."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from msgspec import Struct, field
from multidict import CIMultiDict

from middleware.request import EMPTY_REQUEST, Request
from middleware.sink import Sink
from middleware.usage import NANO, NO_USAGE, Price, Usage

if TYPE_CHECKING:
    from middleware.rules import Limit

BYTES_PER_TOKEN = 4
DEFAULT_OUTPUT_CEILING = 32_000

State = TypeVar("State")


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
    _state: dict[type, Any] | None = None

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


class Turn(Context, kw_only=True):
    """One input to an agent, through to its answer."""

    agent: str = ""
    input: str = ""
    instructions: str = ""

    def checkpoint(self) -> Any:
        return self.model, self.input, self.instructions

    def restore(self, saved: Any) -> None:
        self.model, self.input, self.instructions = saved


class ToolCall(Context, kw_only=True):
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    idempotent: bool = False
    cacheable: bool = False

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
    upstream_ns: int = 0
    """From the start of the first attempt to the end of the last."""
    waited_ns: int = 0
    """In a queue for a limit."""
    status: int = 200

    claims: tuple["Limit", ...] = ()
    shadow_refusals: tuple[str, ...] = ()
    hold: Correctable | None = None

    @property
    def usd(self) -> float:
        return self.cost / NANO

    def follow_edits(self) -> None:
        """For a host that derives `price` and other fields from `model` and `request`: do so again."""

    def destination(self) -> tuple[str, ...] | None:
        """What decides the answer besides the request and its headers. None if no two calls are equal."""
        return self.dialect, self.model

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
