"""The rule by which teams share a queue or a table that has one bound."""


def has_room(*, own: int, used: int, size: int) -> bool:
    """Whether a team that holds `own` of the `used` places, out of `size`, may take one more.

    It may while it holds fewer than are free. So a team alone gets half, the one that holds most is refused
    first, and a team that holds little finds room however much another asks for.
    """
    return own < size - used
