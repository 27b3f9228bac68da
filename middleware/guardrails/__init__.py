"""Checks on what models are told, what they say, and what their tools are asked and answer."""

from middleware.guardrails.guardrail import Guardrail
from middleware.guardrails.personal_data import PersonalData
from middleware.guardrails.scanner import Patterns
from middleware.guardrails.secrets import Secrets
from middleware.guardrails.verdict import Subject, Verdict

__all__ = ["Guardrail", "Patterns", "PersonalData", "Secrets", "Subject", "Verdict"]
