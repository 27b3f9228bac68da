"""The refusals that sessions give. Each is made anew, because an exception keeps its traceback."""

from middleware.errors import Refusal


class SessionLost(Refusal):
    """The turn can't be stored, so it must not go on."""


def busy() -> Refusal:
    message = "This session has a turn running: wait for it, or cancel it."
    return Refusal(message, code="session_busy", status=409, retry_after=1)


def no_session() -> Refusal:
    """The refusal is the same for another team's session as for one that never was."""
    return Refusal("Your team has no such session.", code="not_found")


def storage_full(team: str, stored: int, wanted: int, max_stored: int) -> Refusal:
    message = (
        f"The team {team} has no room to store this: its sessions and memories take {stored:,} of "
        f"{max_stored:,} bytes, and what it is now adding needs {wanted:,} more. "
        "Delete some, send less, or ask for a higher `max_stored`."
    )
    full = Refusal(message, code="storage_full", status=429, limit=f"team:{team}:max_stored")
    full.final = True
    return full


def not_stored(name: str) -> SessionLost:
    """For a turn whose write failed."""
    message = f"The gateway can't store this turn just now. Resume the session {name} later."
    lost = SessionLost(message, code="store_unavailable")
    lost.final = True  # sent again, it would be a new turn
    return lost


def lock_lost() -> SessionLost:
    """For a turn whose write was rejected, as when another turn has locked the session since."""
    message = "This turn lost its hold on the session, and was not stored."
    return SessionLost(message, code="session_busy", status=409)
