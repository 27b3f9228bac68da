"""The admin routes of approvals and the audit log."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from gateway.http.body import read_body
from gateway.http.parameters import limit_in, require_known
from middleware import Request
from middleware.errors import invalid
from middleware.governance.approvals import MAX_SIZE, Approval, Approvals, no_approval
from middleware.governance.audit import SHELVES, Audit
from middleware.messages import ToolUse
from middleware.tools import Tool

_MAX_REASON = 2_000
_SHOWN = (
    "id",
    "team",
    "session",
    "tool",
    "arguments",
    "status",
    "point",
    "reason",
    "agent",
    "key",
    "request_id",
)


class OversightRoutes:
    def __init__(self, approvals: Approvals, audit: Audit, find_tool: Callable[[str], Tool | None]) -> None:
        self._approvals, self._audit, self._find_tool = approvals, audit, find_tool

    async def pending(self, query: Mapping[str, str]) -> dict[str, Any]:
        found = _cursor(query, "after", r"([0-9]{1,15})-([0-9a-f]{32})")
        page, more = await self._approvals.page(
            found and (int(found[1]), found[2]), limit_in(query, 1_000, 1_000)
        )
        return {
            "approvals": [view_of(each) for each in page if query.get("team") in (None, each.team)],
            "next": f"{page[-1].expires}-{page[-1].binding}" if more else None,
        }

    async def one(self, name: str) -> dict[str, Any]:
        if (approval := await self._approvals.get(name)) is None:
            raise no_approval()
        return view_of(approval)

    async def decide(self, name: str, request: web.BaseRequest, by: str) -> dict[str, Any]:
        body = Request(await read_body(request, MAX_SIZE, "an approval's limit"))
        require_known(body, "decision", "arguments", "reason")
        if (decision := body.get("decision", "", str)) not in ("approve", "deny"):
            raise invalid("The field `decision` is `approve` or `deny`.")
        if len(reason := body.get("reason", "", str)) > _MAX_REASON:
            raise invalid(f"The field `reason` has at most {_MAX_REASON:,} characters.")
        arguments = None
        if (raw := body.raw("arguments")) not in (None, b"null"):
            if decision == "deny":
                raise invalid("Only `approve` takes `arguments`.")
            if (arguments := ToolUse("", "", raw.decode()).parsed()) is None:
                raise invalid("The field `arguments` is a JSON object.")
        return view_of(
            await self._approvals.decide(
                name, decision == "approve", by, reason, lambda each: self._edit(each, arguments)
            )
        )

    async def audit_page(self, query: Mapping[str, str]) -> dict[str, Any]:
        if (action := query.get("action", "")) and action not in SHELVES:
            raise invalid(f"`action` is one of: {', '.join(sorted(SHELVES))}.")
        before = int(found[0]) if (found := _cursor(query, "after", "[0-9]{1,15}")) else 10**15
        entries, last = await self._audit.page(
            before, limit_in(query, 100, 1_000), query.get("team", ""), action
        )
        return {"entries": entries, "next": last and str(last)}

    async def record(self, action: str, by: str, reason: str) -> None:
        self._audit.record(action, by=by, reason=reason)
        await self._audit.flush()

    def _edit(self, approval: Approval, arguments: dict[str, Any] | None) -> dict[str, Any]:
        """A slip is refused now, while the approver can still mend it."""
        if arguments is None:
            return approval.arguments
        if approval.point != "tool_call":
            others_kept = all(
                approval.arguments.get(name) == value for name, value in arguments.items() if name != "text"
            )
            if not (isinstance(arguments.get("text"), str) and arguments["text"].strip() and others_kept):
                raise invalid('This approval is for a text, so an edit is `arguments: {"text": "..."}`.')
            return approval.arguments | arguments
        try:
            if (tool := self._find_tool(approval.tool)) is not None:
                tool.check(arguments)
        except ValueError as error:
            raise invalid(
                f"Nothing was decided: the arguments don't fit the schema. {str(error)[:_MAX_REASON]}"
            ) from None
        return arguments


def view_of(approval: Approval) -> dict[str, Any]:
    view = {name: getattr(approval, name) for name in _SHOWN}
    view |= {
        name: datetime.fromtimestamp(getattr(approval, name) / 1000, UTC) for name in ("created", "expires")
    }
    if approval.decided_by:
        view["decision"] = {
            "by": approval.decided_by,
            "reason": approval.decision_reason,
            "edited": approval.edited,
        }
        view["used"] = approval.status == "approved" and bool(approval.taken_by)
    return view


def _cursor(query: Mapping[str, str], name: str, pattern: str) -> re.Match[str] | None:
    if name not in query:
        return None
    if (found := re.fullmatch(pattern, query[name])) is None:
        raise invalid(f"`{name}` is the `next` of the page before.")
    return found
