"""An ordered list of layers, checked and compiled once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self

from middleware.compiler import compile_chain, source_of
from middleware.context import ModelCall, ToolCall, Turn
from middleware.errors import StackError
from middleware.layer import Layer, Middleware, Next, name_of

_CONTEXT_FIELDS = {name for kind in (Turn, ModelCall, ToolCall) for name in kind.__struct_fields__}


class Inspector(Layer, ABC):
    """Has no place of its own in a stack: it wraps each of the other layers."""

    @abstractmethod
    def inspect(self, layer: Middleware) -> Middleware: ...


class Stack:
    def __init__(self) -> None:
        self._layers: list[Middleware] = []

    def use(self, layer: Middleware) -> Self:
        """Add a layer inside those added so far."""
        if isinstance(layer, type):
            raise TypeError(f"use() takes an instance: write {layer.__name__}(), not {layer.__name__}")
        if not callable(layer):
            raise TypeError(f"a layer is a Layer or an async function of (ctx, next), not {type(layer)}")
        self._layers.append(layer)
        return self

    def run(self, terminal: Next) -> Next:
        """Compile the layers around `terminal` into a chain: `await chain(ctx)`."""
        return compile_chain(self._arranged(), terminal)

    def source(self) -> str:
        """The Python that `run` compiles."""
        return source_of(self._arranged())

    def _arranged(self) -> list[Middleware]:
        layers = _with_companions([layer for layer in self._layers if not isinstance(layer, Inspector)])
        _check_order(layers)
        for inspector in self._layers:
            if isinstance(inspector, Inspector):
                return [inspector.inspect(layer) for layer in layers or [Layer()]]
        return layers


def stack_of(layers: Iterable[Middleware]) -> Stack:
    stack = Stack()
    for layer in layers:
        stack.use(layer)
    return stack


def _with_companions(layers: list[Middleware]) -> list[Middleware]:
    arranged: list[Middleware] = []
    for index, layer in enumerate(layers):
        arranged.append(layer)
        if (make := getattr(layer, "_companion", None)) is not None:
            sharing = [at for at, other in enumerate(layers) if getattr(other, "_companion", None) is make]
            if index == sharing[-1]:
                arranged.append(make([layers[at] for at in sharing]))
    return arranged


def _check_order(layers: list[Middleware]) -> None:
    for index, layer in enumerate(layers):
        name, outer, inner = name_of(layer), layers[:index], layers[index + 1 :]
        for other in outer:
            if name_of(other) in _declared(layer, "outside_of"):
                raise StackError(f"`{name}` must be outside `{name_of(other)}`: list `{name}` first")
        for need in _declared(layer, "requires"):
            if any(need in _declared(other, "provides") for other in outer):
                continue
            wanted = f"`{name}` requires `{getattr(need, '__name__', need)}`"
            for other in inner:
                if need in _declared(other, "provides"):
                    late = name_of(other)
                    raise StackError(f"{wanted}, which `{late}` provides: list `{late}` before `{name}`")
            if need not in _CONTEXT_FIELDS:
                raise StackError(f"{wanted}, which no layer in the stack provides")


def _declared(layer: Middleware, attribute: str) -> tuple[object, ...]:
    declared = getattr(layer, attribute, ())
    return (declared,) if isinstance(declared, str | type) else tuple(declared)
