"""Makes it known that the store of sessions, approvals and the audit log has lost writes.

No replica has a copy of those, so they can't be repaired. The store remembers its latest loss, and so every
replica shows it, even one that starts afterwards.
"""

import logging
from datetime import UTC, datetime

from middleware.governance.audit import Audit
from middleware.store.oversight import Loss, OversightStore

log = logging.getLogger("scallion.store")


class StoreLosses:
    """The latest loss, for the log, the audit log, the metrics and the status."""

    def __init__(self, store: OversightStore, audit: Audit) -> None:
        self._store = store
        self._audit = audit
        self._has_checked = False
        self._latest: Loss | None = None

    @property
    def noticed_at(self) -> float:
        """In seconds since the epoch, or 0 if there has been no loss."""
        return 0 if self._latest is None else self._latest.noticed / 1000

    async def check(self) -> None:
        """Asks the store, and reports a loss that is new. Raises `StoreError`."""
        loss = await self._store.check()
        if loss is not None:
            is_new_here = self._latest is None or loss.noticed != self._latest.noticed
            self._latest = loss
            if loss.is_news or (is_new_here and self._has_checked):
                log.critical("%s", _describe(loss))
            if loss.is_news:
                self._audit.record("store.lost", reason=_describe(loss))
        self._has_checked = True

    def status(self) -> dict[str, object] | None:
        loss = self._latest
        if loss is None:
            return None
        since = _time_of(loss.since) if loss.since else None
        return {"since": since, "noticed": _time_of(loss.noticed), "message": _describe(loss)}


def _describe(loss: Loss) -> str:
    span = f"before {_time_of(loss.noticed)}"
    if loss.since:
        span = f"between {_time_of(loss.since)} and {_time_of(loss.noticed)}"
    return (
        f"The store may have LOST what was written {span}: sessions, memories, approvals and entries of the "
        "audit log. An approval that was used or denied then may be open again. Issued keys, revocations and "
        "top-ups are restored by any replica that has run since; if none has, check `scallion keys`."
    )


def _time_of(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"
