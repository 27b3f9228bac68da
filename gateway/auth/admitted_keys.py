"""Keeps one config's keyring and limits in step with the issued keys.

A key and its limits are always added and removed together, with no await between them.
"""

from collections.abc import Callable

from gateway.auth.issued_keys import IssuedKey, IssuedKeys
from gateway.auth.keyring import Keyring
from gateway.config.schema import Config
from middleware.clock import SECOND
from middleware.limits.rules import Limit, LimitIndex


class AdmittedKeys:
    """The issued keys that one config admits. `index_of` gives the index that a limit belongs in."""

    def __init__(
        self, *, config: Config, issued: IssuedKeys, keyring: Keyring, index_of: Callable[[Limit], LimitIndex]
    ) -> None:
        self._config = config
        self._issued = issued
        self._keyring = keyring
        self._index_of = index_of
        self._admitted: dict[str, IssuedKey] = {}

    def sync(self) -> None:
        """Call it when the config takes effect, and whenever the issued keys change."""
        keys = self._issued.keys
        admitted = self._admitted
        outdated = [key_id for key_id, key in admitted.items() if keys.get(key_id) is not key]
        for key_id in outdated:
            stays = key_id in keys and keys[key_id].is_admitted_by(self._config)
            self._remove(admitted.pop(key_id), revoked=not stays)
        for key_id, key in keys.items():
            if key_id not in admitted and key.is_admitted_by(self._config):
                admitted[key_id] = key
                self._add(key)

    def _add(self, key: IssuedKey) -> None:
        entry = key.entry
        expires = round(entry.expires.timestamp() * SECOND) if entry.expires else 0
        hashes = [bytes.fromhex(entry.sha256)]
        self._keyring.add(team=entry.team, name=entry.name, hashes=hashes, models=key.models, expires=expires)
        for limit in key.limits:
            self._index_of(limit).change(added=[limit])

    def _remove(self, key: IssuedKey, *, revoked: bool) -> None:
        self._keyring.remove(bytes.fromhex(key.entry.sha256), revoked=revoked)
        for limit in key.limits:
            self._index_of(limit).change(removed=[limit])
