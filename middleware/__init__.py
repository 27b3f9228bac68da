"""Layers around agent turns, model calls and tool calls, compiled into flat call chains."""

from middleware.context import Context, ModelCall, ToolCall, Turn
from middleware.errors import Refusal, StackError, UpstreamError
from middleware.identity import Identity
from middleware.layer import Layer, Outcome
from middleware.limits.rules import Rule
from middleware.reply import Answer, Reply
from middleware.request import Request
from middleware.sink import Sink, Tap
from middleware.stack import Stack
from middleware.usage import Price, Usage

__all__ = [
    "Answer",
    "Context",
    "Identity",
    "Layer",
    "ModelCall",
    "Outcome",
    "Price",
    "Refusal",
    "Reply",
    "Request",
    "Rule",
    "Sink",
    "Stack",
    "StackError",
    "Tap",
    "ToolCall",
    "Turn",
    "UpstreamError",
    "Usage",
]
