"""`make replay` passes on sound exchanges, and can fail."""

import json
import lzma

import pytest

from gateway.dialects.translation import Translation
from tests.replay import player
from tests.replay.__main__ import main
from tests.replay.exchanges import Exchange, read_exchanges
from tests.replay.report import Report
from tests.support import wire


def line(dialect, *, stream=False, tool=None, asked=None, **changes):
    request = wire.request(dialect, stream=stream, **(asked or {}))
    if dialect == "messages":
        request["max_tokens"] = 100
    body = json.dumps(wire.whole(dialect, wire.Counts(read=5), tool=tool))
    if stream:
        body = b"".join(wire.events(dialect, tool=tool)).decode()
    content_type = "text/event-stream" if stream else "application/json"
    fields = {"id": "one", "host": "example.com", "dialect": dialect, "request": json.dumps(request)}
    return fields | {"status": 200, "content_type": content_type, "body": body} | changes


@pytest.mark.slow
async def test_sound_exchanges_pass(tmp_path):
    lines = [line(dialect, stream=True) for dialect in wire.DIALECTS]
    lines += [line(dialect, tool=("look", {"at": "it"})) for dialect in wire.DIALECTS]
    lines.append(line("chat", status=429, body='{"error": {"message": "Slow down."}}'))
    lines.append(line("responses", asked={"previous_response_id": "resp_0"}))
    path = tmp_path / "exchanges.jsonl.xz"
    path.write_bytes(lzma.compress("\n".join(map(json.dumps, lines)).encode()))
    report = await player.replay(read_exchanges(path))
    assert report.failures == []
    assert report.counts["replies translated"] == {"passed": 32}
    assert "Refused 5 for state stored at a provider: previous_response_id 5" in str(report)


@pytest.mark.slow
async def test_a_changed_text_and_a_broken_rule_fail(monkeypatch):
    whole = Translation.whole
    monkeypatch.setattr(Translation, "whole", lambda self: whole(self).replace(b"Hello", b"Bye"))
    monkeypatch.setattr(player, "TARGETS", [("gpt-4o", "openai", "chat", "responses")])
    report = await player.replay([Exchange(**line("messages"))])
    assert len(report.failures) == 3
    assert "one: requests translated, messages to gpt-4o: the provider would refuse it" in report.failures[0]
    assert "messages to chat, whole: the text: got 'Bye there" in report.failures[1]


@pytest.mark.slow
async def test_a_lost_prompt_fails(monkeypatch):
    exchange = Exchange(**line("chat"))
    send = player.Player._send

    async def send_another_prompt(self, exchange, body):
        if isinstance(body, dict):
            body["messages"][0]["content"] = "Bye"
        return await send(self, exchange, body)

    monkeypatch.setattr(player.Player, "_send", send_another_prompt)
    report = await player.replay([exchange])
    assert report.counts["requests translated"] == {"failed": 3}
    assert "a text of the prompt did not arrive: 'Hi'" in report.failures[0]


def test_only_what_a_target_cannot_do_may_be_refused():
    report = Report()
    for name in ("web_search_20250305", "document"):
        report.refused("requests", Exchange(**line("chat")), "chat", f"`{name}` can't be translated.")
    assert report.counts["requests"] == {"refused": 1, "failed": 1}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("absent.jsonl", None, "can't be read: No such file"),
        ("plain.jsonl.xz", "{}", "can't be read"),
        ("empty.jsonl", "\n", "has no exchanges"),
        ("a.jsonl", json.dumps(line("chat")) + "\n[", "a.jsonl:2: the line is not a JSON object"),
        ("a.jsonl", json.dumps(line("chat", status="200")), "`status` must be a whole number"),
        ("a.jsonl", json.dumps(line("chat") | {"dialect": "gemini"}), "`dialect` must be one of"),
        ("a.jsonl", json.dumps(line("chat", request="[]")), "`request` must hold a JSON object"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_explained(tmp_path, capsys, name, text, said):
    if text is not None:
        (tmp_path / name).write_text(text)
    assert main([str(tmp_path / name)]) == 2
    assert said in capsys.readouterr().err
