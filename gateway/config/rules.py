"""From a config's `limits` and `budget` to the library's rules."""

from collections.abc import Iterable, Iterator

from gateway.config.checks import amounts
from gateway.config.schema import RuleSection
from middleware import Rule


def rules_in(sections: Iterable[RuleSection], team: str = "", key: str = "") -> Iterator[Rule]:
    for section in sections:
        if stated := amounts(section):
            yield Rule(
                team=team,
                key=key,
                name=section.name,
                models=tuple(section.models or ()),
                per=section.per,
                shadow=section.shadow,
                enforce=getattr(section, "enforce", "estimate"),
                **stated,
            )
