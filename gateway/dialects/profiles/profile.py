"""`Profile`: the rules that one model's requests must keep."""

from msgspec import Struct


class Profile(Struct, frozen=True, kw_only=True):
    """The defaults are those of a server that takes whatever its dialect can say."""
