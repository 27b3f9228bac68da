"""Builds a config's providers, and the router that finds a model's targets among them."""

import ssl

from gateway.config import Loaded
from gateway.providers.accounts import Provider, quotas_of
from gateway.providers.breakers import Breakers
from gateway.providers.model_router import ModelRouter
from gateway.runtime.build.prices import build_price_finder
from gateway.runtime.limit_carryover import LimitCarryover
from gateway.runtime.services import Services


def build_model_router(
    loaded: Loaded, *, services: Services, carryover: LimitCarryover, previous: ModelRouter | None
) -> ModelRouter:
    providers = {}
    for name, section in loaded.config.providers.items():
        quotas = carryover.adopt(quotas_of(name, section))
        try:
            providers[name] = Provider(
                name=name, section=section, folder=loaded.folder, quotas=quotas, secrets=services.secrets
            )
        except OSError as error:  # `ca_file` is the only file that a provider reads
            cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            loaded.errors.add(("providers", name, "ca_file"), f"can't be used: {cause}")
    breakers = Breakers(loaded.config, providers, previous.breakers if previous else None)
    return ModelRouter(loaded.config, providers, build_price_finder(loaded, services.clock), breakers)
