"""ALIAS: oversight_checks -> checks.policy and listings."""

from collections.abc import Iterator

from gateway.config.checks.policy import check_policy_arguments as check_policy_arguments
from gateway.config.errors import ConfigPath
from gateway.config.layers.guardrail import GuardrailOptions
from gateway.config.listings import all_listings
from gateway.config.schema import Config


def guardrails_of(config: Config) -> Iterator[tuple[ConfigPath, GuardrailOptions]]:
    for listing in all_listings(config):
        if listing.name == "guardrail":
            yield listing.options_path, listing.options
