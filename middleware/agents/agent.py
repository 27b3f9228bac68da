"""An agent is a list of layers around the one loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from middleware.agents.delegation import agent_tool
from middleware.agents.function_tools import tool
from middleware.agents.layers.compaction import Compaction
from middleware.agents.layers.conclusion import Conclusion
from middleware.agents.layers.event_handler import EventHandler
from middleware.agents.layers.iteration_cap import IterationCap
from middleware.agents.layers.memory import Memory
from middleware.agents.layers.persona import Persona
from middleware.agents.layers.prepare_step import PrepareStep
from middleware.agents.layers.question import Question
from middleware.agents.layers.retrieval import Retrieval
from middleware.agents.layers.step_hooks import StepHooks
from middleware.agents.layers.stop_when import StopWhen
from middleware.agents.layers.summarize import Summarize
from middleware.agents.layers.system_prompt import SystemPrompt
from middleware.agents.layers.tool_dispatch import ToolDispatch
from middleware.agents.layers.tool_loop import ToolLoop
from middleware.agents.layers.turn_gates import AnsweredInput, InputGate, ReplyGate
from middleware.clock import Clock
from middleware.governance.oversight import Oversight
from middleware.governance.policy import Policy
from middleware.guardrails import Guardrail
from middleware.layer import Middleware, Next
from middleware.tools import Tool, ToolSource

SCOPES = ("turn", "step", "model", "tool")
Hook = Callable[..., Any]
"""Sync or async."""
_FUNCTIONS = {
    "instructions": "a text or a function",
    "retrieval": "a function or a FolderIndex",
    **dict.fromkeys(("on_event", "before_step", "prepare_step", "after_step"), "a function"),
}


@dataclass(eq=False)
class Agent:
    """The fields are the keys of an agent in the config, with functions in place of their names."""

    name: str
    _: KW_ONLY
    model: str
    description: str = ""
    instructions: str | Hook = ""
    voice: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence["Tool | ToolSource | Agent | Hook"] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    dialect: str = ""
    stop_when: Mapping[str, Any] = field(default_factory=dict)
    max_steps: int = 100
    max_parallel_tools: int = 16
    max_depth: int = 3
    retrieval: Hook | None = None
    memory: bool = False
    questions: bool = False
    summarize: bool | Mapping[str, Any] = False
    compaction: bool | Mapping[str, Any] = True
    on_event: Hook | None = None
    before_step: Hook | None = None
    prepare_step: Hook | None = None
    after_step: Hook | None = None
    stack: Mapping[str, Sequence[Middleware]] = field(default_factory=dict)
    guardrails: Sequence[Guardrail] = ()
    policy: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        if unknown := self.stack.keys() - SCOPES:
            raise ValueError(f"a stack is for {', '.join(SCOPES)}, and not for `{min(unknown)}`")
        for name in _FUNCTIONS:
            given = getattr(self, name)
            if given and not callable(given) and not (name == "instructions" and isinstance(given, str)):
                raise TypeError(f"`{name}` is {_FUNCTIONS[name]}, not {type(given).__name__}")
        self._tools = [_as_tool(each) for each in self.tools]
        self._policy = Policy(self.policy, f"agents.{self.name}.policy")
        if not all(isinstance(each, Guardrail) for each in self.guardrails):
            raise TypeError("each of `guardrails` is a Guardrail: write Guardrail(check)")
        listed = (layer for layers in self.stack.values() for layer in layers if isinstance(layer, Guardrail))
        self._guardrails = list(dict.fromkeys((*self.guardrails, *listed)))
        self._compiled: dict[object, Any] = {}
        """By the runner that compiled it."""

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    def layers(self, scope: str) -> list[Middleware]:
        """Wherever a guardrail is listed, it runs at its own points."""
        own = [layer for layer in self.stack.get(scope, ()) if not isinstance(layer, Guardrail)]
        return [*self._guardrails, *own] if scope == "model" else own

    def turn_layers(
        self, outermost: Sequence[Middleware], tool_chain: Next, oversight: Oversight, clock: Clock
    ) -> list[Middleware]:
        guarded = bool(self._guardrails or oversight.guardrails or oversight.team_guardrails)
        gate, own = InputGate(oversight, self._guardrails), self.layers("turn")
        layers = [
            self.on_event and EventHandler(self.on_event),
            *outermost,
            Conclusion(),
            SystemPrompt(self.instructions),
            Persona(self._tools, **self.voice),
            self.questions and Question(),
            AnsweredInput(gate) if guarded and own else None,
            *own,
            gate,
            self.memory and Memory(),
            self.retrieval and Retrieval(self.retrieval),
            self.summarize is not False and Summarize(**_options(self.summarize)),
            ToolLoop(),
            # From here inwards, a layer runs once for each step.
            IterationCap(self.max_steps),
            StopWhen(self.stop_when, clock),
            (self.before_step or self.after_step) and StepHooks(self.before_step, self.after_step),
            self.compaction is not False and Compaction(**_options(self.compaction)),
            self.prepare_step and PrepareStep(self.prepare_step),
            *self.layers("step"),
            ToolDispatch(tool_chain, self.max_parallel_tools),
            ReplyGate(oversight, self._guardrails) if guarded else None,
        ]
        return [layer for layer in layers if layer is not None and layer is not False]


def _as_tool(given: "Tool | ToolSource | Agent | Hook") -> Tool | ToolSource:
    if isinstance(given, Agent):
        return agent_tool(given.name, given.description, lambda: given)
    if isinstance(given, Tool | ToolSource):
        return given
    if not callable(given):
        raise TypeError(f"a tool is a function or an Agent, not {type(given).__name__}")
    return tool(given)


def _options(given: bool | Mapping[str, Any]) -> Mapping[str, Any]:
    return given if isinstance(given, Mapping) else {}
