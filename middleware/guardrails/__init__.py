"""Checks on what models are told, what they say, and what their tools are asked and answer.

A `Guardrail` is a layer that applies one check: `Secrets`, `PersonalData`, `Patterns`, or a function of your
own that is given a `Subject` and returns a `Verdict`.

Inside the package, `verdict` has the terms, `review` applies a check, and `model_calls` and `tool_calls` say
where. `body_scan`, `text_locator` and `json_text` find and rewrite the texts in a body, and `stream_guards`
in a stream.
"""

from middleware.guardrails.guardrail import Guardrail
from middleware.guardrails.personal_data import PersonalData
from middleware.guardrails.scanner import Patterns
from middleware.guardrails.secrets import Secrets
from middleware.guardrails.verdict import Subject, Verdict

__all__ = ["Guardrail", "Patterns", "PersonalData", "Secrets", "Subject", "Verdict"]
