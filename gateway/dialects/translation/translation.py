"""`Translation`: one call from a client of one dialect to a provider of another, and its reply.

It only joins the two dialects' readers and writers.
"""

import random

from gateway.dialects.common.compaction import asks_for_compaction
from gateway.dialects.common.dialect import CallParams
from gateway.dialects.common.json_values import SHAPE_ERRORS, encode
from gateway.dialects.common.reply import MAX_STREAM, Misshapen, ModelReply, TooLarge
from gateway.dialects.common.request_writer import TranslationTarget
from gateway.dialects.registry import CONVERSATION_DIALECTS, RESPONSES
from gateway.dialects.responses.compaction_writer import CompactedHistoryWriter, CompactionWriter
from gateway.dialects.translation.request import translate_request
from gateway.dialects.translation.stop_sequences import StopCutter
from middleware import Request, Usage
from middleware.request import EMPTY_REQUEST

MAX_TEXT = 64 * 2**20


class Translation:
    """Making one translates the request `body` from `dialect`, or raises `Untranslatable`.

    Give it the provider's reply with `read_event` or `read_whole`, then call `finish`, and then `ending`
    if the client `streams`, or else `whole`. They raise `Unreadable`.
    """

    def __init__(
        self,
        body: bytes,
        params: CallParams,
        dialect: str,
        target: TranslationTarget,
        input_tokens: int = 0,
        *,
        compacts: bool = False,
    ) -> None:
        """`input_tokens` is the estimate of the prompt, which stands until the provider has counted it.

        `compacts` says that the request is one to `/responses/compact`.
        """
        client = CONVERSATION_DIALECTS[dialect]
        provider = CONVERSATION_DIALECTS[target.dialect]
        translated = translate_request(body, params, dialect, target, compacts=compacts)
        self._request = translated.request
        self.provider_dialect = provider
        self.streams = params.stream
        self.tier = translated.tier
        self.dropped = translated.dropped
        self._received = 0
        self._reply = ModelReply(params.model, max_size=MAX_TEXT)
        self._reply.usage = Usage(input_tokens)
        self._reader = provider.reply_reader(self._reply)
        self._cutter = StopCutter(self._reply, translated.cut_at) if translated.cut_at else None
        writer = client.reply_writer
        if client is RESPONSES and asks_for_compaction(translated.asked):
            writer = CompactedHistoryWriter if compacts else CompactionWriter
        self._writer = writer(
            self._reply if self._cutter is None else self._cutter.reply,
            reply_id=random.randbytes(12).hex(),  # It is no secret, and this saves a system call.
            streams=params.stream,
            asked=translated.asked,
            tools=translated.tools,
        )

    def take_request(self) -> Request:
        """Returns the translated request, once: it is not kept while the reply comes."""
        request = self._request
        self._request = EMPTY_REQUEST
        return request

    def read_event(self, data: bytes, usage: Usage | None) -> list[bytes]:
        """Takes the data of one event and the usage so far, and returns the client's events that are due."""
        self._received += len(data)
        if self._received > MAX_STREAM:
            raise TooLarge(MAX_STREAM)
        self._reader.read_event(data)
        self._reader.raise_if_failed()
        return self._flush(usage, last=False)

    def keep_alive(self) -> list[bytes]:
        """Returns what tells the client of a stream that has begun to wait on."""
        return self._writer.keep_alive()

    def read_whole(self, body: bytes) -> None:
        self._reader.read_whole(body)

    def finish(self, usage: Usage) -> list[bytes]:
        """Returns the remaining events, but for those that tell the client that the reply is whole."""
        self._reader.finish()
        return self._flush(usage, last=True)

    def ending(self) -> list[bytes]:
        return self._writer.ending()

    def whole(self) -> bytes:
        return encode(self._writer.whole())

    def _flush(self, usage: Usage | None, last: bool) -> list[bytes]:
        if usage is not None and (usage.prompt_tokens or last):
            self._reply.usage = usage
        if self._cutter is not None:
            self._cutter.catch_up(last)
        try:
            return self._writer.flush(last)
        except SHAPE_ERRORS:
            raise Misshapen from None
