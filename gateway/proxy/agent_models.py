"""The centre of a turn's onion: one model call, through the agent's own layers and then the team's."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from multidict import CIMultiDict

from gateway.dialects import CONVERSING, sse
from gateway.dialects.conversation import CODECS
from gateway.dialects.conversation.base import Assembly, decode
from gateway.providers.model_router import ModelRouter
from gateway.proxy.call import ProxiedCall
from middleware import Answer, Reply, Sink, UpstreamError
from middleware.agents import Agent
from middleware.context import Context, Turn, TurnState
from middleware.errors import invalid
from middleware.identity import Identity
from middleware.layer import Middleware, Next
from middleware.messages import Message, Text, plain
from middleware.stack import stack_of

_SHOWN_OF_AN_ERROR = 1_000
_MAX_STREAM = 256 * 2**20
_ODD_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class TeamModels:
    def __init__(
        self,
        router: ModelRouter,
        chains: Mapping[str, Next],
        model_filter: Callable[[Identity], Callable[[str], bool] | None],
        observers: Sequence[Middleware],
    ) -> None:
        """`observers` are the outermost layers of every call."""
        self._observers = observers
        self._may_use = model_filter
        self._router = router
        self._chains = chains
        self.window = router.window

    def terminal(self, agent: Agent) -> Callable[[Turn], Awaitable[Message]]:
        return self._caller(
            stack_of([*self._observers, *agent.layers("model")]).run(self._team_chain), agent.dialect
        )

    async def judge(self, ctx: Context, model: str, instructions: str, text: str) -> str:
        """A guardrail's own model call, for which the team whose call is judged pays."""
        aside = Turn.of(
            ctx.identity,
            session=ctx.session,
            request_id=ctx.request_id,
            model=model,
            instructions=instructions,
            messages=[Message.user(text)],
            parent=ctx if isinstance(ctx, Turn) else getattr(ctx, "turn", None),
            run=TurnState(judging=True),
        )
        return (await self._caller(stack_of(self._observers).run(self._team_chain), "")(aside)).text

    def _caller(self, chain: Next, preferred: str) -> Callable[[Turn], Awaitable[Message]]:
        async def call_model(turn: Turn) -> Message:
            dialect = self._router.dialect_for_agents(turn.model, preferred)
            codec, wire = CODECS[dialect], CONVERSING[dialect]
            listener = _Listener(
                codec.assembly(lambda event: None if turn.run.held else turn.emit(event)), turn.sink
            )
            call = ProxiedCall.of(
                turn.identity,
                session=turn.session,
                model=turn.model,
                request_id=turn.request_id,
                sink=listener,
                headers=CIMultiDict(codec.headers),
                turn=turn,
                wire=wire,
                dialect=dialect,
                router=self._router,
                path=wire.path,
                may_use=self._may_use(turn.identity),
            )
            ceiling = self._router.targets(turn.model, dialect).first.output_ceiling
            try:
                body = codec.request(turn, turn.stream, ceiling)
            except UnicodeEncodeError:
                raise invalid("The turn's instructions or messages are not valid Unicode.") from None
            call.read(*wire.estimator.read(body))
            del body
            call.follow_edits()
            try:
                result = await chain(call)
            except UpstreamError as error:
                raise _in_our_words(error) from None
            finally:
                turn.charge(call.usage, call.cost)
            # The usage of several attempts is their sum, which says nothing of the prompt's size.
            counted = call.usage.prompt_tokens + call.usage.output_tokens
            turn.run.context_tokens = counted if len(call.attempts) == 1 else 0
            if isinstance(result, Answer):
                message = Message("assistant", (Text(plain(result.text)),))
            elif not isinstance(result, Reply):
                raise TypeError(
                    f"the stack returned {type(result).__name__}: does every layer return its result?"
                )
            else:
                try:
                    message = codec.reply(
                        listener.assembly.whole() if listener.started else decode(result.body)
                    )
                except _ODD_SHAPE:
                    raise _unreadable() from None
            if turn.stream and not listener.started and not turn.run.held:
                turn.emit_whole(message)
            return message

        return call_model

    def _team_chain(self, call: ProxiedCall) -> Awaitable[Any]:
        return self._chains[call.team](call)


class _Listener(Sink):
    def __init__(self, assembly: Assembly, reader: Sink) -> None:
        self.assembly = assembly
        self._reader = reader
        self._size = 0

    @property
    def blocked(self) -> bool:
        return self._reader.blocked

    async def drain(self) -> None:
        await self._reader.drain()

    def write(self, event: bytes) -> None:
        self._started = True
        self._size += len(event)
        if self._size > _MAX_STREAM:
            raise UpstreamError(f"The model's reply is longer than {_MAX_STREAM >> 20} MiB.", retryable=False)
        if (data := sse.parse(event)[1]).startswith(b"{"):
            try:
                self.assembly.take(decode(data))
            except _ODD_SHAPE:
                raise _unreadable() from None


def _in_our_words(error: UpstreamError) -> UpstreamError:
    """The provider's own error is in its dialect, which is not the caller's."""
    said = ""
    with suppress(*_ODD_SHAPE):
        said = (
            f" It said: {decode(error.reply.body)['error']['message'][:_SHOWN_OF_AN_ERROR]}"
            if error.reply
            else ""
        )
    error.message, error.reply = error.message + said, None
    return error


def _unreadable() -> UpstreamError:
    return UpstreamError("The model's reply doesn't have its dialect's shape.", retryable=False)
