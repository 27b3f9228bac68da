"""Calendar periods in UTC. A day is its number since the Unix epoch; a week starts on Monday."""

from datetime import date, timedelta

_EPOCH = date(1970, 1, 1)
_KEPT_MONTHS = 13


def period_of(day: int, period: str) -> range:
    if period == "day":
        return range(day, day + 1)
    today = date_of(day)
    if period == "week":
        return range(day - today.weekday(), day - today.weekday() + 7)
    first = today.replace(day=1)
    following = (first + timedelta(32)).replace(day=1)
    return range(day_of(first), day_of(following))


def earliest_open_day(day: int) -> int:
    """The first day that any current period includes."""
    return min(period_of(day, "week").start, period_of(day, "month").start)


def earliest_kept_day(day: int) -> int:
    """Usage is kept for this month and the thirteen whole ones before it."""
    today = date_of(day)
    year, month = divmod(today.year * 12 + today.month - 1 - _KEPT_MONTHS, 12)
    return day_of(date(year, month + 1, 1))


def date_of(day: int) -> date:
    return _EPOCH + timedelta(day)


def day_of(when: date) -> int:
    return (when - _EPOCH).days


def midnight(day: int) -> str:
    return f"{date_of(day)}T00:00:00Z"
