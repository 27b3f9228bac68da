"""An API key from the config."""

import hashlib
from collections.abc import Mapping

from gateway.credentials.base import Credentials


class StaticKey(Credentials):
    """An API key that never changes. An empty key sends no header, for a provider that needs none."""

    def __init__(self, key: str) -> None:
        self._key = key
        # Stores hold this digest, so what goes into it can't change.
        self.fingerprint = hashlib.sha256(f"holder {key}".encode()).hexdigest()[:8]

    def static_headers(self, key_header: str) -> Mapping[str, str]:
        if not self._key:
            return {}
        if key_header == "authorization":
            return {key_header: f"Bearer {self._key}"}
        return {key_header: self._key}
