"""Between the neutral messages and each dialect, for hosted agents' calls and for translation."""

from gateway.dialects.conversation.base import Codec
from gateway.dialects.conversation.chat import ChatCodec
from gateway.dialects.conversation.messages import MessagesCodec
from gateway.dialects.conversation.responses import ResponsesCodec

CODECS: dict[str, Codec] = {codec.name: codec for codec in (ChatCodec(), ResponsesCodec(), MessagesCodec())}
