"""Parsing only the parts of a request that raise an alarm finds all that parsing the whole of it does."""

import json
import random
import re

import pytest

from gateway.dialects import CONVERSATION_DIALECTS
from middleware import Request
from middleware.guardrails import Secrets
from middleware.guardrails.body_scan import Selection, scan
from middleware.guardrails.json_text import RepeatedName
from middleware.guardrails.verdict import POINTS
from tests.support.oversight import PRIVATE_KEY, SECRET


class SecretsInEveryText(Secrets):
    """The plain way, which trusts no search of the unparsed body."""

    def alarm_in(self, document, start):
        return start


SECRETS = Secrets()
PLAIN_SECRETS = SecretsInEveryText()
WALK = CONVERSATION_DIALECTS["chat"].text_locator.request
SELECTION = Selection(WALK, "input", frozenset(POINTS), frozenset(("system", "user", "assistant")))
PASSWORD = "aB3dE5fG7hJ9kL1mN2pQ"

HARMLESS = (
    "plain",
    "é😀",
    "\ud83d",
    '"],',
    "\\",
    "\\n",
    "\n",
    "a/b",
    "<&>",
    "sk-learn-is-a-fine-library",
)
HARMFUL = (
    *(SECRET, PRIVATE_KEY, PRIVATE_KEY[:60], f"Bearer {PASSWORD}", f"xai-{PASSWORD}"),
    *(f'token = "{PASSWORD}"', f"\u017fecret:{PASSWORD}", f"api_\u212aey={PASSWORD}"),  # s and k, in any case
    *("db://me:pä&ß😀@host", "Authorization: Basic bWU6cGFzcw=="),
)
_string = re.compile(r'"(?:[^"\\]|\\.)*"')
_escape_or_character = re.compile(r'\\u....|\\.|[^"]')


class Bodies:
    """Makes requests in the shapes of all three dialects, and spells them in many ways."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def body(self):
        fields = [
            ("system", self.content()),
            ("metadata", self.text()),
            (self.random.choice(("messages", "Messages", "input")), self.some(self.message, 6)),
            ("tools", self.some(lambda: {"description": self.text(), "key": self.text()}, 2)),
        ]
        self.random.shuffle(fields)
        return self.spelled(dict(fields)).encode(errors="backslashreplace")

    def some(self, make, most):
        return [make() for _ in range(self.random.randint(0, most))]

    def word(self):
        return self.random.choice(HARMFUL if self.random.random() < 0.1 else HARMLESS)

    def text(self):
        if self.random.random() < 0.15:
            return self.spelled(self.arguments())
        return self.random.choice(("", " ")).join(self.some(self.word, 3))

    def arguments(self):
        return {self.random.choice(("password", self.word())): self.random.choice((PASSWORD, self.text()))}

    def content(self):
        return self.text() if self.random.random() < 0.5 else self.some(self.block, 2)

    def block(self):
        kind = self.random.choice(("text", "thinking", "tool_use", "tool_result"))
        if kind == "tool_use":
            return {"type": kind, "input": self.arguments()}
        return {"type": kind, "content" if kind == "tool_result" else kind: self.text()}

    def message(self):
        role = self.random.choice(("user", "assistant", "tool", "a call", "a text"))
        if role == "a call":
            return {"type": "function_call", "arguments": self.spelled(self.arguments())}
        return self.text() if role == "a text" else {"role": role, "content": self.content()}

    def spelled(self, value):
        document = json.dumps(
            value,
            indent=self.random.choice((None, 1)),
            ensure_ascii=self.random.random() < 0.5,
            separators=self.random.choice(((",", ":"), (", ", ": "), ("\t,", "\r\n:     "))),
        )
        return _string.sub(self.with_needless_escapes, document)

    def with_needless_escapes(self, string):
        def escaped(found):
            if not found[0].isascii() or len(found[0]) > 1 or self.random.random() < 0.8:
                return found[0]
            return "\\/" if found[0] == "/" else f"\\u{ord(found[0]):04X}"

        return _escape_or_character.sub(escaped, string[0]) if self.random.random() < 0.05 else string[0]


def outcome(source, scanner, action):
    found = scan(source, SELECTION, scanner, action, 10)
    assert found.failure is None
    return found.findings, [(each.text, each.role, each.kind) for each in found.subjects], found.rewritten


@pytest.mark.parametrize("action", ["redact", "block", "require_approval"])
def test_the_parts_give_what_the_whole_gives(action):
    bodies = Bodies(action)
    with_a_secret = 0
    for _ in range(100):
        body = bodies.body()
        plain = outcome(body, PLAIN_SECRETS, action)
        assert outcome(Request(body), SECRETS, action) == plain, body
        with_a_secret += bool(plain[0])
    assert 20 < with_a_secret < 90


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_secret_is_found_as_the_whole_of_the_first_and_of_the_last_entry(ensure_ascii):
    for text in HARMFUL:
        body = json.dumps({"input": [text, "Hello.", text]}, ensure_ascii=ensure_ascii).encode()
        first, middle, last = json.loads(outcome(Request(body), SECRETS, "redact")[2])["input"]
        assert (first, middle, last) == (SECRETS.redacted(text), "Hello.", SECRETS.redacted(text))


@pytest.mark.parametrize("count", [1, 16, 17, 40])
def test_every_secret_is_redacted_however_many_messages_have_one(count):
    body = json.dumps({"messages": [{"content": "Hello."}, {"content": SECRET}] * count}).encode()
    found = scan(Request(body), SELECTION, SECRETS, "redact", 10)
    assert found.rewritten == body.replace(SECRET.encode(), b"[REDACTED]")


def test_white_space_in_a_calls_arguments_hides_no_password():
    call = {"type": "tool_use", "input": {"password": PASSWORD}}
    body = json.dumps({"messages": [call]}, separators=(",", "\n:\t")).encode()
    found = scan(Request(body), SELECTION, SECRETS, "redact", 10)
    assert found.rewritten == body.replace(PASSWORD.encode(), b"[REDACTED]")


def test_a_repeated_field_hides_no_secret():
    body = b'{"messages":[{"content":"Hello."},{"content":"%b","content":"Hello."}]}' % SECRET.encode()
    with pytest.raises(RepeatedName):
        scan(Request(body), SELECTION, SECRETS, "redact", 10)
