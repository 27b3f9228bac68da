"""Anthropic's Messages."""

# ALIAS: gateway.dialects.messages.ERROR_TYPES -> gateway.dialects.ERROR_STATUSES (inverted, of all dialects)
from gateway.dialects.messages.dialect import ERROR_TYPES as ERROR_TYPES
