"""ALIAS: gateway.providers.provider -> gateway.providers.accounts"""

from gateway.providers.accounts import ProviderAccount

Provider = ProviderAccount  # ALIAS: provider.Provider -> accounts.ProviderAccount
