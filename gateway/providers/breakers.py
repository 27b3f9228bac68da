"""The circuit breakers of one config: one for each account and upstream model.

A target that a reload leaves as it was keeps its very breaker, so the calls in flight still report to it.
"""

from collections.abc import Iterator, Mapping
from weakref import WeakValueDictionary

from gateway.config import schema
from gateway.providers.accounts import Provider, ProviderAccount
from gateway.providers.breaker import Breaker
from middleware.patterns import matches

_MAX_INHERITED = 8_192


class Breakers:
    """Making it changes nothing of `previous`, since a reload may yet be refused. Then call `activate`."""

    def __init__(
        self, config: schema.Config, providers: Mapping[str, Provider], previous: "Breakers | None"
    ) -> None:
        self._settings = config.breaker
        # A breaker lasts as long as a cached target has it, and callers can push those out with made-up
        # names. So the breakers of the names in the config are pinned.
        self._all: WeakValueDictionary[tuple[ProviderAccount, str], Breaker] = WeakValueDictionary()
        self._pinned: set[Breaker] = set()
        self._inherited: list[Breaker] = []
        if previous is not None:
            self._inherit(previous, config, providers)

    def activate(self) -> None:
        """Gives the inherited breakers this config's settings."""
        for breaker in self._inherited:
            breaker.configure(self._settings)

    def of(self, account: ProviderAccount, model: str, *, shown_as: str, pin: bool) -> Breaker:
        """`shown_as` names the model in the log, and so is never a caller's text."""
        breaker = self._all.get((account, model))
        if breaker is None:
            breaker = Breaker(f"the model `{shown_as}` at `{account.id}`", self._settings)
            self._all[account, model] = breaker
        if pin:
            self._pinned.add(breaker)
        return breaker

    def resting(self) -> Iterator[tuple[ProviderAccount, str]]:
        """Yields the account and the model of each target that is unhealthy."""
        for target, breaker in self._all.items():
            if breaker.is_resting:
                yield target

    def _inherit(
        self, previous: "Breakers", config: schema.Config, providers: Mapping[str, Provider]
    ) -> None:
        accounts = {each.identity: each for provider in providers.values() for each in provider.accounts}
        models: dict[str, set[str]] = {name: set() for name in config.providers}
        for name, section in config.models.items():
            for target in section.targets:
                models[target.provider].add(target.model or name)

        # This runs in a thread while calls add breakers, and `valuerefs` copies them in one step.
        for reference in previous._all.valuerefs():
            breaker = reference()
            old_account, model = reference.key
            account = accounts.get(old_account.identity)
            if breaker is None or account is None:
                continue
            named = models[account.name]
            if model in named or any("*" in pattern and matches(pattern, model) for pattern in named):
                self._all[account, model] = breaker
                self._inherited.append(breaker)
        self._inherited.sort(key=lambda each: (each not in previous._pinned, not each.is_troubled))
        del self._inherited[len(previous._pinned) + _MAX_INHERITED :]
