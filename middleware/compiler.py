"""Turns layers into the source of flat coroutines that do what `Layer.__call__` does.

Only overridden hooks appear, and only async ones are awaited. An onion-form layer needs a `next` to
call, so it ends one function and begins another; so does nesting near Python's limits. Layers and
their settings reach the code as bound names, never as text.
"""

import hashlib
import linecache
import re
from collections.abc import Sequence
from functools import lru_cache
from inspect import iscoroutinefunction
from types import CodeType
from typing import Any

from middleware.layer import Layer, Middleware, Next, Outcome, name_of, overrides, undoing_edits

# Python 3.11 allows 20 nested loops and `try`s, and 100 indents. One layer adds at most 5 and 6.
_MAX_BLOCKS = 12
_MAX_INDENTS = 60


def compile_chain(layers: Sequence[Middleware], terminal: Next) -> Next:
    program = _Program(layers)
    namespace = {**program.names, "terminal": terminal}
    exec(_code(program.source), namespace)
    chain: Next = namespace["chain"]
    return chain


def source_of(layers: Sequence[Middleware]) -> str:
    return _Program(layers).source


@lru_cache(maxsize=256)
def _code(source: str) -> CodeType:
    filename = f"<stack {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return compile(source, filename, "exec")


class _Program:
    def __init__(self, layers: Sequence[Middleware]) -> None:
        self._layers = layers
        self.names: dict[str, Any] = {"Outcome": Outcome, "undoing_edits": undoing_edits}
        self._unwritten = [("chain", 0)]
        functions = []
        while self._unwritten:
            name, first = self._unwritten.pop()
            body = [*self._body(first, blocks=0, indents=0), "return result"]
            functions.append("\n".join([f"async def {name}(ctx):", *_indent(body)]))
        self.source = "\n\n\n".join(functions) + "\n"

    def _body(self, index: int, blocks: int, indents: int) -> list[str]:
        """Lines that leave in `result` what the layers from `index` inwards return."""
        if index == len(self._layers) or blocks >= _MAX_BLOCKS or indents >= _MAX_INDENTS:
            return [f"result = await {self._function_from(index)}(ctx)"]
        layer = self._layers[index]
        if isinstance(layer, Layer) and not overrides(layer, "__call__"):
            return self._hooks(index, layer, blocks, indents)
        inside = self._function_from(index + 1)
        if getattr(layer, "repeats", False):
            inside = f"undoing_edits({inside})"
        return [f"result = await {self._bind(index, 'call', layer)}(ctx, {inside})"]

    def _hooks(self, index: int, layer: Layer, blocks: int, indents: int) -> list[str]:
        def call(hook: str, *arguments: str) -> str:
            method = getattr(layer, hook)
            waits = "await " if iscoroutinefunction(method) else ""
            return f"{waits}{self._bind(index, hook, method)}({', '.join(('ctx', *arguments))})"

        before, enter, tap, again, after, exit = (
            overrides(layer, hook) for hook in ("before", "enter", "tap", "again", "after", "exit")
        )
        opened = 3 * again + tap + exit
        lines = self._body(index + 1, blocks + opened, indents + opened + before + 1)
        attempt, saved, sink, token = (f"{name}_{index}" for name in ("attempt", "saved", "sink", "token"))
        if again:
            lines = [
                f"{attempt} = 0",
                "while True:",
                f"    {attempt} += 1",
                "    try:",
                f"        {saved} = ctx.checkpoint()",
                "        try:",
                *_indent(lines, 3),
                "        finally:",
                f"            ctx.restore({saved})",
                "    except Exception as error:",
                f"        delay = {call('again', f'Outcome({attempt}, None, error)')}",
                "        if delay is None:",
                "            raise",
                "    else:",
                f"        delay = {call('again', f'Outcome({attempt}, result)')}",
                "        if delay is None:",
                "            break",
                f"    await {self._bind(index, 'sleep', layer._clock.sleep)}(delay)",
            ]
        if tap:
            lines = [
                f"{sink} = ctx.sink",
                f"ctx.sink = {call('tap', sink)}",
                "try:",
                *_indent(lines),
                "finally:",
                f"    ctx.sink = {sink}",
            ]
        if after:
            lines = [*lines, f"result = {call('after', 'result')}"]
        if exit:
            held = token if enter else "None"
            lines = [
                "try:",
                *_indent(lines),
                "except BaseException as error:",
                f"    {call('exit', held, 'error')}",
                "    raise",
                call("exit", held, "None"),
            ]
        if enter:
            lines = [f"{token} = {call('enter')}", *lines]
        if before:
            lines = [f"result = {call('before')}", "if result is None:", *_indent(lines)]
        return lines

    def _function_from(self, index: int) -> str:
        if index == len(self._layers):
            return "terminal"
        name = f"chain_from_{index}"
        self._unwritten.append((name, index))
        return name

    def _bind(self, index: int, role: str, value: object) -> str:
        word = re.sub(r"[^a-z_]", "", name_of(self._layers[index]).lower())[:40] or "layer"
        name = f"{word}_{index}_{role}"
        self.names[name] = value
        return name


def _indent(lines: list[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
