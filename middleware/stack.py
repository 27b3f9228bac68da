"""An ordered list of layers, checked and compiled once.

Every mistake in the order is raised by `run`, before any call. A chain does not change with its stack.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self

from middleware.compiler import compile_chain, source_of
from middleware.context import ModelCall, ToolCall, Turn
from middleware.errors import StackError
from middleware.layer import Layer, Middleware, Next, companion_factory_of, name_of

_CONTEXT_FIELDS = frozenset(Turn.__struct_fields__ + ModelCall.__struct_fields__ + ToolCall.__struct_fields__)


class Inspector(Layer, ABC):
    """A layer, such as `Lint`, that has no position of its own: it wraps each of the stack's other layers."""

    @abstractmethod
    def inspect(self, layer: Middleware) -> Middleware:
        """Return what runs in place of `layer`."""


class Stack:
    """Layers in order, the outermost first.

    A call passes them in that order on its way to the terminal, and its result passes them in reverse.

        chain = Stack().use(Retry(attempts=3)).use(Timeout(first_event="1m")).run(call_model)
        reply = await chain(ModelCall(team="search", model="fast"))

    Compile a stack once, and use the chain for any number of calls at a time.
    """

    def __init__(self) -> None:
        self._layers: list[Middleware] = []

    def use(self, layer: Middleware) -> Self:
        """Add a layer inside those added so far, and return the stack.

        Args:
            layer: An instance of `Layer`, or an async function of `(ctx, next)`.

        Raises:
            TypeError: If it is a class, or is not callable.
        """
        if isinstance(layer, type):
            raise TypeError(f"use() takes an instance: write {layer.__name__}(), not {layer.__name__}")
        if not callable(layer):
            raise TypeError(f"a layer is a Layer or an async function of (ctx, next), not {type(layer)}")
        self._layers.append(layer)
        return self

    def run(self, terminal: Next) -> Next:
        """Compile the layers around `terminal` into a chain. Nothing is called until `await chain(ctx)`.

        Args:
            terminal: The async function of `(ctx)` that does the work and returns the result.

        Raises:
            StackError: If the order breaks a layer's `requires` or `outside_of`.
        """
        return compile_chain(self._arranged(), terminal)

    def source(self) -> str:
        """Return the Python that `run` compiles, to show which hooks run and in what order.

        Raises:
            StackError: As `run` does.
        """
        return source_of(self._arranged())

    def _arranged(self) -> list[Middleware]:
        """The layers as they run: with their companions, checked, and wrapped by the first inspector."""
        ordinary = [layer for layer in self._layers if not isinstance(layer, Inspector)]
        inspectors = [layer for layer in self._layers if isinstance(layer, Inspector)]
        layers = _with_companions(ordinary)
        _check_order(layers)
        if not inspectors:
            return layers
        if not layers:
            layers = [Layer()]  # so that the terminal is still inspected
        return [inspectors[0].inspect(layer) for layer in layers]


def stack_of(layers: Iterable[Middleware]) -> Stack:
    """A stack of these layers, the outermost first."""
    stack = Stack()
    for layer in layers:
        stack.use(layer)
    return stack


def _with_companions(layers: list[Middleware]) -> list[Middleware]:
    """Add each companion just inside the last of the layers that share it."""
    arranged: list[Middleware] = []
    for index, layer in enumerate(layers):
        arranged.append(layer)
        factory = companion_factory_of(layer)
        if factory is None:
            continue
        is_last = all(companion_factory_of(inner) is not factory for inner in layers[index + 1 :])
        if is_last:
            sharing = [other for other in layers if companion_factory_of(other) is factory]
            arranged.append(factory(sharing))
    return arranged


def _check_order(layers: list[Middleware]) -> None:
    for index, layer in enumerate(layers):
        outer = layers[:index]
        inner = layers[index + 1 :]
        _check_outside_of(layer, outer)
        for need in _declared(layer, "requires"):
            _check_provided(layer, need, outer, inner)


def _check_outside_of(layer: Middleware, outer: list[Middleware]) -> None:
    name = name_of(layer)
    for other in outer:
        if name_of(other) in _declared(layer, "outside_of"):
            raise StackError(f"`{name}` must be outside `{name_of(other)}`: list `{name}` first")


def _check_provided(
    layer: Middleware, need: object, outer: list[Middleware], inner: list[Middleware]
) -> None:
    """Require that an outer layer provides `need`, or that it is a context field that no layer provides."""
    if any(need in _declared(other, "provides") for other in outer):
        return
    name = name_of(layer)
    requirement = f"`{name}` requires `{getattr(need, '__name__', need)}`"
    for other in inner:
        if need in _declared(other, "provides"):
            provider = name_of(other)
            raise StackError(f"{requirement}, which `{provider}` provides: list `{provider}` before `{name}`")
    if need not in _CONTEXT_FIELDS:
        raise StackError(f"{requirement}, which no layer in the stack provides")


def _declared(layer: Middleware, attribute: str) -> tuple[object, ...]:
    """A layer's `provides`, `requires` or `outside_of`. A lone name or type counts as a list of one."""
    declared = getattr(layer, attribute, ())
    if isinstance(declared, str | type):
        return (declared,)
    return tuple(declared)
