"""What every kind of context has: who is calling, where a stream goes, and room for a layer's own state.

`team` and `key` are plain fields, because every call reads them and a program may set them. `identity`
always agrees with them.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from middleware.identity import ANONYMOUS, Identity
from middleware.sink import Sink

State = TypeVar("State")
Kind = TypeVar("Kind", bound="Context")
Fields = ParamSpec("Fields")


class Context(Struct, kw_only=True, eq=False):
    """The `ctx` that a layer is given: the base of `ModelCall`, `Turn` and `ToolCall`.

    One context belongs to one call. A layer may change its fields, and the layers inside see the change.
    It takes no new attributes, so keep what your layer knows about a call in `state`:

        @dataclass
        class Tally:
            events: int = 0

        ctx.state(Tally).events += 1
    """

    team: str = ""
    """The name of the caller's team."""
    key: str = ""
    """The name of the caller's key, never its secret."""
    session: str = ""
    """The id of the session that the call belongs to, if any."""
    model: str = ""
    """The model to call. In the gateway, it names an entry of `models`."""
    request_id: str = ""
    """The id of the request that led to this call, as the logs show it."""
    sink: Sink = field(default_factory=Sink)
    """Where a stream's events go. The default discards them."""
    cache: str = ""
    """`hit`, `miss` or `coalesced`, once a cache has seen the call."""
    saved: tuple[int, int] = (0, 0)
    """The tokens and the nano-dollars that a cache spared."""
    reusable: bool = True
    """Set it to False to keep the result out of a cache."""
    _identity: Identity = ANONYMOUS
    _state: dict[type, Any] | None = None

    @classmethod
    def of(
        cls: Callable[Fields, Kind], identity: Identity, *args: Fields.args, **fields: Fields.kwargs
    ) -> Kind:
        """Makes a context for a call on behalf of `identity`, which gives its `team` and `key`.

        The other arguments are the constructor's: `ModelCall.of(ctx.identity, model="fast")`.
        """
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
        """Returns this call's own instance of `kind`, which is made without arguments on first use."""
        if self._state is None:
            self._state = {}
        if kind not in self._state:
            self._state[kind] = kind()
        instance: State = self._state[kind]
        return instance

    def checkpoint(self) -> Any:
        """Returns a copy of what layers may edit, so that a repeat can start from the same input."""
        return self.model

    def restore(self, saved: Any) -> None:
        """Undoes the edits that were made since `checkpoint` returned `saved`."""
        self.model = saved

    def __repr__(self) -> str:
        # Prompts and arguments stay out of whatever prints a context.
        return f"<{type(self).__name__} team={self.team!r} model={self.model!r} id={self.request_id!r}>"
