"""`agent/NAME` as a model. The client keeps the history, so the turn is not stored."""

from gateway.dialects.conversation.history import read_history
from gateway.http.client_sink import ClientSink
from gateway.proxy.call import ProxiedCall
from gateway.routes.turn_sinks import SpeechSink, note_spend
from middleware import Refusal, Usage
from middleware.agents import Agent, runner
from middleware.errors import Failure, invalid
from middleware.store.sessions import require_user


async def answer_as_a_model(host: runner.Runner, agent: Agent, call: ProxiedCall, sink: ClientSink) -> None:
    if call.dialect == "embeddings" or call.path != call.wire.path:
        raise invalid("An agent answers only chat completions, Responses and Messages.")
    history = read_history(call.request, call.dialect)
    speaker = SpeechSink(sink, call.wire.speech(call.request, call.request_id)) if call.stream else None
    try:
        turn = await host.converse(
            agent,
            history.messages,
            runner.RunRequest(call.identity, call.request_id, speaker),
            session=call.session,
            user=require_user(history.user) if agent.memory else "",
            instructions=history.instructions,
        )
    finally:
        if speaker is not None:
            speaker.stop()
    assert turn.run.outcome is not None
    note_spend(call, result := turn.run.outcome)
    if (failure := turn.run.failure) is not None:
        raise _not_to_be_repeated(failure) if turn.run.transcript.acted else failure
    usage = Usage(call.usage.prompt_tokens, call.usage.output_tokens)
    cut_off = result.status == "stopped" and result.stop_reason != "refusal"
    output = result.output or (f"[The agent was stopped: {result.stop_reason}.]" if cut_off else "")
    if speaker is None:
        sink.send_json(call.wire.say(output, call.model, call.request_id, usage, cut_off))
    else:
        speaker.finish(output, usage, cut_off)


def _not_to_be_repeated(failure: Failure) -> Failure:
    """An SDK would send the call again by itself, and that would be a new turn."""
    message = f"{failure.message} The agent had already run tools, which another try may run again."
    final = Refusal(message, code=failure.code, status=failure.status, limit=getattr(failure, "limit", None))
    final.final = True
    return final
