"""Turns layers into the source of flat coroutines that do what `Layer.__call__` does.

Only overridden hooks appear, and only async ones are awaited. Function middleware needs a `next` to
call, so it ends one function and begins another; so does nesting near Python's limits. Layers and
their settings reach the code as bound names, never as text.

A layer `Audit` with a sync `before` and an async `after` compiles to:

    async def chain(ctx):
        result = audit_0_before(ctx)
        if result is None:
            result = await terminal(ctx)
            result = await audit_0_after(ctx, result)
        return result
"""

import hashlib
import linecache
import re
from collections.abc import Sequence
from functools import lru_cache
from inspect import iscoroutinefunction
from types import CodeType
from typing import Any, NamedTuple

from middleware.layer import Layer, Middleware, Next, Outcome, clock_of, name_of, overrides, undoing_edits

# Python 3.11 allows 20 nested loops and `try`s, and 100 indents. One layer adds at most 5 and 6.
_MAX_BLOCKS = 12
_MAX_INDENTS = 60
_BLOCKS_OPENED_BY = {"again": 3, "tap": 1, "exit": 1}
_MAX_NAME_LENGTH = 40


def compile_chain(layers: Sequence[Middleware], terminal: Next) -> Next:
    """Return one async function of `(ctx)` that runs the layers, the outermost first, around `terminal`."""
    program = _Program(layers)
    namespace = {**program.names, "terminal": terminal}
    exec(_code(program.source), namespace)
    chain: Next = namespace["chain"]
    return chain


def source_of(layers: Sequence[Middleware]) -> str:
    """Return the Python that `compile_chain` runs."""
    return _Program(layers).source


@lru_cache(maxsize=256)
def _code(source: str) -> CodeType:
    """Compile the source under a file name that `linecache` knows, so that tracebacks show its lines."""
    digest = hashlib.sha256(source.encode()).hexdigest()
    filename = f"<stack {digest[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return compile(source, filename, "exec")


class _Depth(NamedTuple):
    """How deeply a line is nested in its function: in loops and `try`s, and in indents of any kind."""

    blocks: int = 0
    indents: int = 0

    def is_at_limit(self) -> bool:
        return self.blocks >= _MAX_BLOCKS or self.indents >= _MAX_INDENTS

    def inside(self, layer: Layer) -> "_Depth":
        """The depth of the lines that this layer's hooks are written around."""
        blocks = sum(count for hook, count in _BLOCKS_OPENED_BY.items() if overrides(layer, hook))
        indents = blocks + 1  # the extra one also bounds the layers in a function, and so our recursion
        if overrides(layer, "before"):
            indents += 1
        return _Depth(self.blocks + blocks, self.indents + indents)


class _Program:
    """The `source` of one chain, and the `names` that it needs in its globals.

    Each run of lines leaves its outcome in the variable `result`. A layer's lines are written from the
    inside out: each `_with_` method takes the lines so far, and wraps them in one hook.
    """

    def __init__(self, layers: Sequence[Middleware]) -> None:
        self._layers = layers
        self.names: dict[str, Any] = {"Outcome": Outcome, "undoing_edits": undoing_edits}
        self._unwritten = [("chain", 0)]
        """The name and the first layer of each function that is called, and is yet to be written."""
        functions = []
        while self._unwritten:
            name, first_layer = self._unwritten.pop()
            functions.append(self._function(name, first_layer))
        self.source = "\n\n\n".join(functions) + "\n"

    def _function(self, name: str, first_layer: int) -> str:
        body = [*self._lines_from(first_layer, _Depth()), "return result"]
        return "\n".join([f"async def {name}(ctx):", *_indent(body)])

    def _lines_from(self, index: int, depth: _Depth) -> list[str]:
        """Lines that leave in `result` what the layers from `index` inwards return."""
        if index == len(self._layers) or depth.is_at_limit():
            return [f"result = await {self._function_from(index)}(ctx)"]
        layer = self._layers[index]
        if isinstance(layer, Layer) and not overrides(layer, "__call__"):
            return self._hook_layer(index, layer, depth)
        return self._function_middleware(index, layer)

    def _function_middleware(self, index: int, layer: Middleware) -> list[str]:
        inner = self._function_from(index + 1)
        if getattr(layer, "repeats", False):
            inner = f"undoing_edits({inner})"
        return [f"result = await {self._bind(index, 'call', layer)}(ctx, {inner})"]

    def _hook_layer(self, index: int, layer: Layer, depth: _Depth) -> list[str]:
        lines = self._lines_from(index + 1, depth.inside(layer))
        token = f"token_{index}" if overrides(layer, "enter") else "None"
        if overrides(layer, "again"):
            lines = self._with_again(index, layer, lines)
        if overrides(layer, "tap"):
            lines = self._with_tap(index, lines)
        if overrides(layer, "after"):
            lines = self._with_after(index, lines)
        if overrides(layer, "exit"):
            lines = self._with_exit(index, token, lines)
        if overrides(layer, "enter"):
            lines = self._with_enter(index, token, lines)
        if overrides(layer, "before"):
            lines = self._with_before(index, lines)
        return lines

    def _with_again(self, index: int, layer: Layer, lines: list[str]) -> list[str]:
        attempt = f"attempt_{index}"
        saved = f"saved_{index}"
        ask_after_error = self._hook_call(index, "again", f"Outcome({attempt}, None, error)")
        ask_after_result = self._hook_call(index, "again", f"Outcome({attempt}, result)")
        sleep = self._bind(index, "sleep", clock_of(layer).sleep)
        return [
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
            f"        delay = {ask_after_error}",
            "        if delay is None:",
            "            raise",
            "    else:",
            f"        delay = {ask_after_result}",
            "        if delay is None:",
            "            break",
            f"    await {sleep}(delay)",
        ]

    def _with_tap(self, index: int, lines: list[str]) -> list[str]:
        sink = f"sink_{index}"
        return [
            f"{sink} = ctx.sink",
            f"ctx.sink = {self._hook_call(index, 'tap', sink)}",
            "try:",
            *_indent(lines),
            "finally:",
            f"    ctx.sink = {sink}",
        ]

    def _with_after(self, index: int, lines: list[str]) -> list[str]:
        return [*lines, f"result = {self._hook_call(index, 'after', 'result')}"]

    def _with_exit(self, index: int, token: str, lines: list[str]) -> list[str]:
        return [
            "try:",
            *_indent(lines),
            "except BaseException as error:",
            f"    {self._hook_call(index, 'exit', token, 'error')}",
            "    raise",
            self._hook_call(index, "exit", token, "None"),
        ]

    def _with_enter(self, index: int, token: str, lines: list[str]) -> list[str]:
        return [f"{token} = {self._hook_call(index, 'enter')}", *lines]

    def _with_before(self, index: int, lines: list[str]) -> list[str]:
        return [f"result = {self._hook_call(index, 'before')}", "if result is None:", *_indent(lines)]

    def _hook_call(self, index: int, hook: str, *arguments: str) -> str:
        """The expression that calls a layer's hook with `ctx` and `arguments`."""
        method = getattr(self._layers[index], hook)
        name = self._bind(index, hook, method)
        call = f"{name}({', '.join(('ctx', *arguments))})"
        return f"await {call}" if iscoroutinefunction(method) else call

    def _function_from(self, index: int) -> str:
        """The name of a function that runs the layers from `index` inwards. It is written later."""
        if index == len(self._layers):
            return "terminal"
        name = f"chain_from_{index}"
        self._unwritten.append((name, index))
        return name

    def _bind(self, index: int, role: str, value: object) -> str:
        """Give `value` a global name. Only letters and underscores of the layer's own name get into it."""
        letters = re.sub(r"[^a-z_]", "", name_of(self._layers[index]).lower())
        prefix = letters[:_MAX_NAME_LENGTH] or "layer"
        name = f"{prefix}_{index}_{role}"
        self.names[name] = value
        return name


def _indent(lines: list[str], levels: int = 1) -> list[str]:
    return ["    " * levels + line for line in lines]
