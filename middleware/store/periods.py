"""Calendar periods in UTC. A day is its number since the Unix epoch; a week starts on Monday."""

from datetime import date, timedelta

_EPOCH = date(1970, 1, 1)


def period_of(day: int, period: str) -> range:
    if period == "day":
        return range(day, day + 1)
    today = _EPOCH + timedelta(day)
    if period == "week":
        return range(day - today.weekday(), day - today.weekday() + 7)
    first = today.replace(day=1)
    following = (first + timedelta(32)).replace(day=1)
    return range((first - _EPOCH).days, (following - _EPOCH).days)


def earliest_open_day(day: int) -> int:
    """The first day that any current period includes."""
    return min(period_of(day, "week").start, period_of(day, "month").start)


def midnight(day: int) -> str:
    return f"{_EPOCH + timedelta(day)}T00:00:00Z"
