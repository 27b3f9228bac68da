"""Parts of the patterns by which a meter knows an event that adds text to a reply and says nothing else.

Nearly all of a stream is such events, and one match costs far less than decoding. A pattern takes only what
is certain: one whole event, of compact and valid JSON. Whatever it declines is decoded as usual.
"""

import msgspec

_PLAIN = r'[^"\\\x00-\x1f]*+'
TEXT = rf'"({_PLAIN}(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{{4}}){_PLAIN})*+)"'
"""A string, whose content is captured. It is a pattern's only kind of group."""
_SCALAR = rf'(?:"{_PLAIN}"|[1-9][0-9]*+|0|null|\[\])'


def object_with(member: str, read_as: type[msgspec.Struct], *also_unread: str, first: str = "") -> str:
    """An object that has `member`, and otherwise only simple members that are null or that `read_as` skips.

    `also_unread` names fields that the meter reads only from other events. The object begins with `first`.
    """
    read = "|".join(name for name in read_as.__struct_fields__ if name not in also_unread)
    name, _, _ = member.partition(":")
    other = rf'(?:"(?!(?:{read})")\w++":{_SCALAR}|(?!{name})"\w++":null)'
    return rf"\{{{first}(?:{other},)*+{member}(?:,{other})*+ *+\}}"
