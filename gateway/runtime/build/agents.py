"""From a config's `agents` to agents."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from gateway.config import Loaded, imports, schema
from gateway.config.errors import ConfigPath
from gateway.runtime.build.stacks import Stacks
from gateway.tools.toolbox import Toolbox
from middleware.agents import Agent, FolderIndex
from middleware.agents.runner import Runner

_HOOKS = ("on_event", "before_step", "prepare_step", "after_step")
_AS_THEY_ARE = ("model", "description", "settings", "memory", "questions")
_IF_GIVEN = ("dialect", "max_steps", "max_parallel_tools", "max_depth")


def build_agents(
    loaded: Loaded, stacks: Stacks, toolbox: Toolbox, runner: Runner, agents: dict[str, Agent]
) -> None:
    """Fills `agents`, where the toolbox looks sub-agents up. What can't be made is a fault of the config."""
    for name, section in loaded.config.agents.items():
        place: ConfigPath = ("agents", name)
        fields = {key: getattr(section, key) for key in _AS_THEY_ARE} | schema.given(section, _IF_GIVEN)
        for hook, reference in schema.given(section, _HOOKS).items():
            with loaded.errors.caught((*place, hook)):
                fields[hook] = imports.resolve_function(reference, loaded.folder)
        with loaded.errors.caught((*place, "instructions")):
            fields["instructions"] = _instructions(section.instructions, loaded)
        with loaded.errors.caught((*place, "retrieval")):
            fields["retrieval"] = section.retrieval and _retriever(section.retrieval, loaded)
        fields["stack"] = {
            scope: stacks.layers(entries, (*place, "stack", scope))
            for scope, entries in asdict(section.stack).items()
        }
        fields["guardrails"] = [
            layer
            for index, each in enumerate(section.guardrails)
            for layer in stacks.guardrail(each, (*place, "guardrails", index))
        ]
        with loaded.errors.caught(place):
            agents[name] = Agent(
                name,
                policy=[*map(schema.given, section.policy)],
                voice=asdict(section.voice),
                tools=[toolbox.matching(section.tools)],
                stop_when=_conditions(section.stop_when),
                summarize=_switch(section.summarize),
                compaction=_switch(section.compaction),
                **fields,
            )
            runner.compile(agents[name])


def _switch(section: schema.Switch) -> bool | Mapping[str, Any]:
    options = schema.given(section)
    return options if options.pop("enabled") else False


def _conditions(section: schema.Conditions) -> dict[str, Any]:
    conditions = schema.given(section)
    return conditions | ({"all": [*map(schema.given, conditions["all"])]} if "all" in conditions else {})


def _instructions(section: schema.Instructions, loaded: Loaded) -> Any:
    if section.python is not None:
        return imports.resolve_function(section.python, loaded.folder)
    if section.file is not None:
        data = (loaded.folder / section.file).read_bytes()
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig").strip()
    return section.text or ""


def _retriever(section: schema.Retrieval, loaded: Loaded) -> Any:
    if section.python is not None:
        return imports.resolve_function(section.python, loaded.folder)
    assert section.folder is not None
    return FolderIndex(loaded.folder / section.folder, passages=section.passages)
