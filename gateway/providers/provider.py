"""ALIAS: this whole module -> gateway.providers.accounts. Rewrite `Provider` first, then `ProviderEntry`."""

from pathlib import Path

from gateway.config import schema
from gateway.providers import accounts

Provider = accounts.ProviderAccount  # ALIAS: Provider -> accounts.ProviderAccount


class ProviderEntry(accounts.Provider):  # ALIAS: ProviderEntry -> accounts.Provider, which takes its quotas
    def __init__(self, name: str, section: schema.Provider, folder: Path, secrets: list[str]) -> None:
        quotas = accounts.quotas_of(name, section)
        super().__init__(name=name, section=section, folder=folder, quotas=quotas, secrets=secrets)
