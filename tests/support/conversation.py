"""A conversation with tools, kept by an official SDK's own stream helper and sent back as it gave it."""

import json
from typing import NamedTuple


class Said(NamedTuple):
    text: str
    calls: list
    """Each an id, a name and arguments."""
    stop: str
    usage: dict


class Conversation:
    def __init__(self, gateway, dialect, prompt, tools, streams=True, **fields):
        self._sdk = gateway.anthropic() if dialect == "messages" else gateway.openai()
        self._step = getattr(self, f"_{dialect}")
        self._streams, self._fields, self._calls = streams, {"model": "m", **fields}, []
        self.tools, self.history = tools, [{"role": "user", "content": prompt}]

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._sdk.close()

    async def step(self, *results):
        said = await self._step(
            [(call[0], result) for call, result in zip(self._calls, results, strict=True)]
        )
        self._calls = said.calls
        return said

    async def _ask(self, resource, final, tools, **fields):
        fields |= self._fields | ({"tools": tools} if tools else {})
        if not self._streams:
            return await resource.create(**fields)
        async with resource.stream(**fields) as events:
            return await getattr(events, final)()

    async def _chat(self, results):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]
        tools = [
            {"type": "function", "function": {"name": n, "parameters": s}} for n, s in self.tools.items()
        ]
        usage = {"stream_options": {"include_usage": True}} if self._streams else {}
        got = await self._ask(
            self._sdk.chat.completions, "get_final_completion", tools, messages=self.history, **usage
        )
        self.history.append((message := got.choices[0].message).to_dict())
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        return Said(message.content or "", calls, got.choices[0].finish_reason, got.usage.to_dict())

    async def _responses(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": id, "output": text} for id, text in results
        ]
        tools = [
            {"type": "function", "name": n, "parameters": s, "strict": False} for n, s in self.tools.items()
        ]
        got = await self._ask(self._sdk.responses, "get_final_response", tools, input=self.history)
        self.history += [item.to_dict() for item in got.output]
        calls = [
            (c.call_id, c.name, json.loads(c.arguments)) for c in got.output if c.type == "function_call"
        ]
        return Said(got.output_text, calls, got.status, got.usage.to_dict())

    async def _messages(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
        self.history += [{"role": "user", "content": blocks}] if blocks else []
        tools = [{"name": n, "input_schema": s} for n, s in self.tools.items()]
        got = await self._ask(
            self._sdk.messages, "get_final_message", tools, messages=self.history, max_tokens=100
        )
        self.history.append({"role": "assistant", "content": got.content})
        calls = [(c.id, c.name, c.input) for c in got.content if c.type == "tool_use"]
        text = "".join(block.text for block in got.content if block.type == "text")
        return Said(text, calls, got.stop_reason, got.usage.to_dict())
