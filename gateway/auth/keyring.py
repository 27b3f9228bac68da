"""All the keys that one config admits: its own, and those that were issued."""

from collections.abc import Callable, Mapping

from gateway.auth.keys import Caller
from gateway.config.checks import digests
from gateway.config.schema import Config
from middleware import Refusal
from middleware.layer import Next
from middleware.patterns import matches_any


class Keyring:
    def __init__(self, config: Config, chains: Mapping[str, Next]) -> None:
        self._teams, self._chains = config.teams, chains
        self._agents = {
            name: [agent for agent in config.agents if matches_any(team.agents, agent)]
            for name, team in config.teams.items()
        }
        self._by_name: dict[tuple[str, str], Caller] = {}
        self.callers: dict[bytes, Caller] = {}
        """By the hashes of their secrets."""
        for team_name, team in config.teams.items():
            for name, key in team.keys.items():
                self.add(team_name, name, digests(key), key.models)

    def add(
        self, team: str, name: str, hashes: list[bytes], models: list[str] | None, expires: int = 0
    ) -> None:
        allowed = [patterns for patterns in (self._teams[team].models, models) if patterns is not None]
        caller = Caller(team, name, allowed, self._chains[team], self._agents[team], expires)
        self.callers |= dict.fromkeys(hashes, caller)
        self._by_name.setdefault((team, name), caller)

    def remove(self, hashed: bytes, revoked: bool) -> None:
        caller = self.callers.pop(hashed)
        if revoked:  # for a request whose body is still coming
            caller.expires = 1
        if self._by_name.get((caller.team, caller.key)) is caller:
            del self._by_name[caller.team, caller.key]

    def may_use(self, team: str, key: str) -> Callable[[str], bool] | None:
        """For each step of a turn. None if it may use every model."""
        if (caller := self._by_name.get((team, key))) is not None:
            return caller.may_use if caller.allowed else None
        if key:  # its limits have gone with it
            raise Refusal("This turn's API key has been revoked.", code="invalid_api_key")
        models = self._teams[team].models
        return None if models is None else lambda model: matches_any(models, model)
