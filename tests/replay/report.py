"""Counts what a replay found, and says which refusals are right."""

import re
from collections import Counter, defaultdict

BEYOND_A_TARGET = {
    "another provider's own tools": (
        r"(web_search|web_fetch|code_execution|advisor|memory|computer|bash|text_editor)(_\w+)?"
        r"|code_interpreter|file_search|image_generation|mcp|mcp_servers|openrouter:\w+"
    ),
    "state stored at a provider": (
        r"previous_response_id|conversation|prompt|container|item_reference|file_id|background"
    ),
    "audio and video": r"(input_)?audio|modalities|video_url",
    "several choices, or their probabilities": r"n|\S*logprobs|logit_bias",
    "a provider's own moderation": r"moderation",
}
"""What a target can't do at all, by the name that the gateway's refusal quotes. Any other is a failure."""
_NEVER_SERVED = {
    "background": r"Background responses are refused",
    "conversation": r"Your team made no `conv_",
    "previous_response_id": r"Your team made no `resp_",
}
"""The gateway refuses these for any target, as docs/api.md says."""


class Report:
    def __init__(self):
        self.counts = defaultdict(Counter)
        self.failures = []
        self.refusals = defaultdict(Counter)

    def passed(self, check):
        self.counts[check]["passed"] += 1

    def failed(self, check, exchange, route, why):
        self.counts[check]["failed"] += 1
        self.failures.append(f"{exchange.id}: {check}, {route}: {why}")

    def refused(self, check, exchange, route, message):
        names = re.findall(r"`([^`]+)` can't", message)
        names += [name for name, words in _NEVER_SERVED.items() if re.match(words, message)]
        for name in names:
            for cause, pattern in BEYOND_A_TARGET.items():
                if re.fullmatch(pattern, name):
                    self.counts[check]["refused"] += 1
                    self.refusals[cause][name] += 1
                    return
        self.failed(check, exchange, route, f"refused: {message}")

    def __str__(self):
        lines = [f"FAILED {failure}" for failure in self.failures]
        for cause, names in sorted(self.refusals.items()):
            each = ", ".join(f"{name} {count}" for name, count in names.most_common())
            lines.append(f"Refused {names.total()} for {cause}: {each}")
        lines.append(f"{'':20}{'passed':>8}{'refused':>8}{'failed':>8}")
        for check, counts in self.counts.items():
            lines.append(f"{check:20}{counts['passed']:8}{counts['refused']:8}{counts['failed']:8}")
        return "\n".join(lines)
