"""The keys of `profile`, with which a provider or a target overrides the built-in rules."""

from gateway.config.fields import Section


class ProfileSection(Section, kw_only=True):
    """A key that is left out keeps its built-in value."""
