"""What Anthropic's Messages API refuses.

Fields and blocks are the SDK's types. What each model takes is from pydantic-ai's profiles/anthropic.py,
whose authors probed the live API. The other rules are worded as the API's errors are, from memory.
"""

import re

from tests.support.strict import schemas
from tests.support.strict.shapes import check_shape, require
from tests.support.strict.thinking import BINDING_BETA, THINKING, blocks, check_thinking

_NEWEST = (99, 0)
_SAMPLING = ("temperature", "top_p", "top_k")
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class Model:
    """A name that isn't Claude's is taken for the newest Opus."""

    def __init__(self, name):
        found = re.search(r"(opus|sonnet|haiku|fable|mythos)-(\d)(?:[-.](\d)(?!\d))?", name)
        family = found[1] if found else "opus"
        version = (int(found[2]), int(found[3] or 0)) if found else _NEWEST
        if "claude-3" in name:
            version = (3, 0)
        top = family in ("fable", "mythos")
        latest = version >= ((5, 1) if top else (5, 5))
        self.binds = latest and (family, version) != ("mythos", (5, 1))
        self.forces_tools = not latest or family == "haiku"
        self.samples = version < (4, 7)
        self.prefills = version < (4, 6)
        self.late_system = version >= (4, 8) and (family, version) != ("sonnet", (5, 0))
        self.most_output = 128_000 if version >= (4, 6) else 64_000
        self.caps_effort_without_thinking = version >= (5, 0) and (family, version) != ("sonnet", (5, 0))
        self.thinking = {"adaptive"} if version >= (4, 6) else set()
        if version < (4, 7):
            self.thinking.add("enabled")
        if not top and not (latest and family == "opus"):
            self.thinking.add("between_tools" if latest and family == "sonnet" else "disabled")
        self.efforts = set()
        if version >= (4, 6) or (family, version) == ("opus", (4, 5)):
            self.efforts = {"low", "medium", "high"}
        if version >= (4, 6):
            self.efforts |= {"max", "xhigh"} if version >= (4, 7) else {"max"}


def check(name, body, headers, *, own_signatures):
    from anthropic.types.beta.message_create_params import MessageCreateParamsBase

    model = Model(name)
    rest = {field: each for field, each in body.items() if field not in ("stream", *_SAMPLING)}
    check_shape(rest, MessageCreateParamsBase)
    _check_settings(model, body, headers)
    _check_sampling(model, body, headers)
    _check_tools(model, body)
    _check_turns(model, body)
    _check_pairs(body["messages"])
    _check_cache_marks(body)
    for where, block in _blocks_of(body):
        _check_block(where, block)
    check_thinking(body, bound=model.binds, own_signatures=own_signatures)


def _check_settings(model, body, headers):
    require(1 <= body["max_tokens"] <= model.most_output, f"max_tokens: must be 1 to {model.most_output}")
    thinking = body.get("thinking") or {}
    kind = thinking.get("type")
    require(not kind or kind in model.thinking, f'"thinking.type.{kind}" is not supported for this model.')
    if kind == "enabled":
        require(thinking["budget_tokens"] >= 1024, "thinking.enabled.budget_tokens: must be at least 1024")
        fits = thinking["budget_tokens"] < body["max_tokens"]
        require(fits, "`max_tokens` must be greater than `thinking.budget_tokens`.")
    if thinking.get("block_binding") and headers is not None:
        asked = BINDING_BETA in headers.get("anthropic-beta", "")
        require(asked, f"thinking.block_binding requires `{BINDING_BETA}` in the `anthropic-beta` header.")
    effort = (body.get("output_config") or {}).get("effort")
    require(not effort or effort in model.efforts, f"This model does not support effort level {effort!r}.")
    if kind in ("disabled", "between_tools") and model.caps_effort_without_thinking:
        require(effort not in ("xhigh", "max"), f"Effort {effort!r} is not supported when thinking is off.")
    user = (body.get("metadata") or {}).get("user_id") or ""
    require(not re.search(r"\S@\S+\.\w", user), "metadata.user_id: appears to contain an email address.")
    require(len(user) <= 512, "metadata.user_id: String should have at most 512 characters")
    visible = all(stop.strip() for stop in body.get("stop_sequences", ()))
    require(visible, "stop_sequences: each stop sequence must contain non-whitespace")


def _check_sampling(model, body, headers):
    given = [field for field in _SAMPLING if field in body]
    if not given:
        return
    old_version = (headers or {}).get("anthropic-version", "") < "2026-10-21"
    require(model.samples and old_version, f"`{given[0]}` is deprecated for this model.")
    require(0 <= body.get("temperature", 1) <= 1, "temperature: range: 0..1")
    require(given[:2] != ["temperature", "top_p"], "`temperature` and `top_p` cannot both be specified.")
    if (body.get("thinking") or {}).get("type") in ("enabled", "adaptive"):
        plain = body.get("temperature", 1) == 1 and body.get("top_p", 1) >= 0.95 and "top_k" not in body
        require(plain, f"`{given[0]}` may not be changed when thinking is enabled.")


def _check_tools(model, body):
    tools = body.get("tools", [])
    names = [tool["name"] for tool in tools if "name" in tool]
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")
    loaded = not tools or not all(tool.get("defer_loading") for tool in tools)
    require(loaded, "At least one tool must have defer_loading=false. All tools cannot be deferred.")
    strict = []
    for n, tool in enumerate(tools):
        if "input_schema" in tool:
            require(_NAME.fullmatch(tool["name"]), f"tools.{n}.custom.name: should match {_NAME.pattern}")
            schemas.check_claude_tool(tool["input_schema"], f"tools.{n}.custom.input_schema")
            if tool.get("strict"):
                schemas.check_claude_strict(tool["input_schema"], f"tools.{n}.custom")
                strict.append(tool["input_schema"])
    require(len(strict) <= 20, f"Too many strict tools ({len(strict)}). The maximum is 20.")
    if output := (body.get("output_config") or {}).get("format"):
        schemas.check_claude_strict(output["schema"], "output_config.format.schema")
        strict.append(output["schema"])
    schemas.check_claude_complexity(strict)
    choice = body.get("tool_choice") or {}
    if choice.get("type") in ("any", "tool"):
        require(model.forces_tools, 'tool_choice: type "tool" and "any" are not supported for this model.')
        require(tools, "tool_choice may only be specified while providing tools")
        require("name" not in choice or choice["name"] in names, "tool_choice: Tool not found in tools")
        budgeted = (body.get("thinking") or {}).get("type") == "enabled"
        require(not budgeted, "Thinking may not be enabled when tool_choice forces tool use.")


def _check_turns(model, body):
    messages = body["messages"]
    require(messages, "messages: at least one message is required")
    roles = [message["role"] for message in messages]
    for n, message in enumerate(messages):
        final = n == len(messages) - 1 and roles[n] == "assistant"
        filled = message["content"] or final or "output_config" in message
        require(filled, f"messages.{n}: all messages must have non-empty content")
        if roles[n] == "system":
            require(model.late_system, f"messages.{n}: role 'system' is not supported on this model")
            placed = n > 0 and roles[n - 1] != "assistant" and roles[n + 1 : n + 2] != ["user"]
            require(placed, f"messages.{n}: role 'system' must follow a user turn, and precede none")
        kinds = [block["type"] for block in blocks(message["content"])]
        foreign = {"image", "document", "tool_result"} if roles[n] != "user" else {"tool_use", *THINKING}
        require(foreign.isdisjoint(kinds), f"messages.{n}: a block is not permitted in a {roles[n]} message")
        if roles[n] == "assistant" and kinds and roles[n + 1 : n + 2] != ["assistant"]:
            require(kinds[-1] != "thinking", f"messages.{n}: The final block cannot be `thinking`.")
    last = blocks(messages[-1]["content"])
    if roles[-1] == "assistant" and last and last[-1]["type"] == "text":
        require(model.prefills, "This model does not support assistant message prefill.")
        require(last[-1]["text"] == last[-1]["text"].rstrip(), "final assistant content ends with whitespace")


def _check_pairs(messages):
    """Neighbours of one role are one turn, and a turn's results come before all else in it."""
    waiting, role = set(), None
    unanswered = "`tool_use` ids were found without `tool_result` blocks immediately after"
    for n, message in enumerate(messages):
        require(
            not waiting or message["role"] == "user" or role == "assistant", f"messages.{n}: {unanswered}"
        )
        role = message["role"]
        for block in blocks(message["content"]):
            if block["type"] == "tool_use":
                require(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"messages.{n}: invalid tool_use.id")
                require(block["id"] not in waiting, f"messages.{n}: `tool_use` ids must be unique")
                require(re.fullmatch(r".{1,200}", block["name"]), f"messages.{n}: invalid tool_use.name")
                waiting.add(block["id"])
            elif block["type"] == "tool_result":
                expected = block["tool_use_id"] in waiting
                require(expected, f"messages.{n}: unexpected `tool_use_id` found in `tool_result` blocks")
                waiting.remove(block["tool_use_id"])
            elif role != "assistant":
                require(not waiting, f"messages.{n}: {unanswered}")
    require(not waiting, f"messages.{len(messages) - 1}: {unanswered}")


def _blocks_of(body):
    for block in blocks(body.get("system") or None):
        yield "system", block
    for n, message in enumerate(body["messages"]):
        for place, block in enumerate(blocks(message["content"] or None)):
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                for inner in block["content"]:
                    yield f"messages.{n}.content.{place}.tool_result", inner
            yield f"messages.{n}.content.{place}", block


def _check_block(where, block):
    if block["type"] == "text":
        require(block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text")
    if block["type"] == "tool_result" and block.get("is_error"):
        require(block.get("content"), f"{where}: content cannot be empty if `is_error` is true")
    source = block.get("source")
    if isinstance(source, dict) and source["type"] == "url":
        require(source["url"].startswith("https://"), f"{where}: Only HTTPS URLs are supported.")
    if isinstance(source, dict) and source["type"] == "base64":
        require(re.fullmatch(r"[A-Za-z0-9+/]+=*", source["data"]), f"{where}: invalid base64 data")


def _check_cache_marks(body):
    holders = [*body.get("tools", ()), *(block for _, block in _blocks_of(body)), body]
    marked = [each for each in holders if each.get("cache_control")]
    require(
        len(marked) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(marked)}."
    )
    require(
        not any(each.get("defer_loading") for each in marked), "A deferred tool cannot have cache_control."
    )
    long = [each["cache_control"].get("ttl") == "1h" for each in marked]
    require(long == sorted(long, reverse=True), "a ttl='1h' cache_control must not come after a ttl='5m' one")
