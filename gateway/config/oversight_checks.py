"""What must hold of a config's guardrails and policy."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import asdict

from gateway.config.agent_checks import tool_names
from gateway.config.errors import ConfigErrors, ConfigPath, suggest
from gateway.config.schema import Config, GuardrailOptions, LayerEntry, PolicyRule, given
from gateway.config.values import CHECKS
from middleware.governance.policy import test_of
from middleware.guardrails.verdict import POINTS
from middleware.patterns import matches, overlap
from middleware.tools import Tool

_SCANNERS = ("secrets", "pii", "patterns")
_OWN = "module:attribute"
_ONLY_FOR = {
    "patterns": ("patterns",),
    "kinds": ("secrets", "pii"),
    "replacement": _SCANNERS,
    "window": _SCANNERS,
    "url": ("webhook",),
    "headers": ("webhook",),
    "model": ("judge",),
    "instructions": ("judge",),
    "options": (_OWN,),
}
_REQUIRED = {"patterns": ("patterns",), "webhook": ("url",), "judge": ("model", "instructions")}
_TOOL_POINTS = ("tool_call", "tool_result")
_BUILT_IN_TOOLS = ("ask_user", "remember", "forget")
_LONGEST_WAIT_SECONDS = 300


def check_oversight(config: Config, errors: ConfigErrors) -> None:
    for place, options in guardrails_of(config):
        _check_guardrail(options, place, config, errors)
    _check_policy(config.policy, ("policy",), config, errors)
    for name, agent in config.agents.items():
        _check_policy(agent.policy, ("agents", name, "policy"), config, errors)
    if config.approvals.wait > _LONGEST_WAIT_SECONDS:
        errors.add(("approvals", "wait"), "must be at most 5m")
    if any(entry.name == "guardrail" for team in config.teams.values() for entry in team.stack):
        for index, entry in enumerate(config.stack):
            if entry.name == "team":
                break
            if entry.name == "cache" and entry.options.shared:
                errors.add(
                    ("stack", index),
                    "a shared cache would answer for a team's guardrail: list it after `team`",
                )


def check_policy_arguments(config: Config, tools: Mapping[str, Tool], errors: ConfigErrors) -> None:
    """A rule on a misspelt argument would never match."""
    policies: dict[ConfigPath, list[PolicyRule]] = {("policy",): config.policy}
    policies |= {("agents", name, "policy"): agent.policy for name, agent in config.agents.items()}
    for place, rules in policies.items():
        for index, rule in enumerate(rules):
            if not rule.tool or not all(name in tools for name in rule.tool):
                continue
            known = [
                each.casefold() for name in rule.tool for each in tools[name].parameters.get("properties", ())
            ]
            for path in (rule.arguments or ()) if known else ():
                if path.casefold() not in known and path.casefold().split(".")[0] not in known:
                    errors.warn(
                        (*place, index, "arguments", path),
                        f"is no argument of this tool{suggest(path, known)}",
                    )


def guardrails_of(config: Config) -> Iterator[tuple[ConfigPath, GuardrailOptions]]:
    stacks: dict[ConfigPath, list[LayerEntry]] = {
        ("stack",): config.stack,
        ("tool_stack",): config.tool_stack,
    }
    stacks |= {("teams", name, "stack"): team.stack for name, team in config.teams.items()}
    for name, agent in config.agents.items():
        stacks |= {
            ("agents", name, "stack", scope): entries for scope, entries in asdict(agent.stack).items()
        }
        yield from (
            (("agents", name, "guardrails", index), each) for index, each in enumerate(agent.guardrails)
        )
    for place, entries in stacks.items():
        for index, entry in enumerate(entries):
            if entry.name == "guardrail":
                yield (*place, index, "guardrail"), entry.options


def points_of(options: GuardrailOptions, place: ConfigPath) -> Sequence[str]:
    return options.at or _points_at(place)


def _points_at(place: ConfigPath) -> Sequence[str]:
    around_tools = place[0] == "tool_stack" or (place[0] == "agents" and place[2:4] == ("stack", "tool"))
    return _TOOL_POINTS if around_tools else POINTS


def _check_guardrail(
    options: GuardrailOptions, place: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    check = options.check if options.check in CHECKS else _OWN
    for key in given(options, tuple(_ONLY_FOR)):
        if check not in _ONLY_FOR[key]:
            errors.add(
                (*place, key), f"is only for the check {' or '.join(f'`{each}`' for each in _ONLY_FOR[key])}"
            )
    for key in _REQUIRED.get(check, ()):
        if not getattr(options, key) and not errors.has_any((*place, key)):
            errors.add(place, f"the check `{check}` needs `{key}`")
    for key in ("at", "roles"):
        if getattr(options, key) == []:
            errors.add((*place, key), "is empty; leave it out to cover all")
    if not set(options.at or ()) <= set(_points_at(place)):
        errors.add(
            (*place, "at"),
            "around tools there is only tool_call and tool_result; list it in `stack` for the others",
        )
    if options.stream == "window" and check not in _SCANNERS:
        errors.add(
            (*place, "stream"), "`window` is for secrets, pii and patterns; this check needs a whole text"
        )
    if options.window and options.stream != "window":
        errors.add((*place, "window"), "needs `stream: window`")
    if check == "judge" and options.action == "redact":
        errors.add((*place, "action"), "a judge doesn't say what to redact; use block or require_approval")
    if options.model and (
        "*" in options.model or not any(matches(entry, options.model) for entry in config.models)
    ):
        missing = f"`{errors.shown(options.model)}` is no model of `models`"
        errors.add((*place, "model"), missing + suggest(options.model, config.models))


def _check_policy(
    rules: Sequence[PolicyRule], place: ConfigPath, config: Config, errors: ConfigErrors
) -> None:
    tools = [*tool_names(config), *config.agents, *_BUILT_IN_TOOLS]
    for index, rule in enumerate(rules):
        for key, known in (("team", list(config.teams)), ("agent", ["", *config.agents]), ("tool", tools)):
            if (patterns := getattr(rule, key)) == []:
                errors.add((*place, index, key), "is empty; leave it out to cover all")
            for pattern in (
                each for each in patterns or () if not any(overlap(each, name) for name in known)
            ):
                # A program can bring agents and tools of its own.
                (errors.add if key == "team" else errors.warn)(
                    (*place, index, key),
                    f"`{errors.shown(pattern)}` matches no {key}{suggest(pattern, filter(None, known))}",
                )
        for path, condition in (rule.arguments or {}).items():
            with errors.caught((*place, index, "arguments", path)):
                test_of(condition)
