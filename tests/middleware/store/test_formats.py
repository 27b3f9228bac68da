"""What each release stored opens whole. The files were written by the first release of each format."""

import pytest

from middleware import Refusal
from middleware.agents.history import view_of
from middleware.transcript import Transcript
from tests.support.agents import SIGNATURE, heard, hosting, resume, says, session
from tests.support.formats import FORMATS, restore
from tests.support.ledger import BUDGETS, SESSION, imported, spent
from tests.support.oversight import audited, decide, pending


@pytest.mark.parametrize("name", ["sqlite_2.sql", "redis_1.json", "export_1.jsonl"])
async def test_a_ledger_with_its_own_and_imported_spend(start, tmp_path, redis, name):
    export = (FORMATS / "export_1.jsonl").read_bytes()
    gateway = await start(team=BUDGETS, **restore(name, tmp_path, redis))
    if not name.startswith("export"):
        assert await spent(gateway) == [60, 60]
    await imported(gateway, export)
    calls = 1 if name.startswith("export") else 2
    assert ((await gateway.usage())["usd"], await spent(gateway)) == (calls * 0.00022, [calls * 30] * 2)
    assert (await gateway.call("responses", previous_response_id="resp_1", headers=SESSION)).status == 200
    await start.stop()


@pytest.mark.parametrize("name", ["sqlite_3.sql", "redis_sessions_1.json"])
async def test_a_session_with_every_kind_of_entry_and_a_memory(start, tmp_path, redis, provider, name):
    store = restore(name, tmp_path, redis)
    gateway = await start(**store, **hosting({"add": {}}, dialect="messages", memory=True, questions=True))
    stored = await session(gateway, "s")
    assert (stored["status"], len(stored["transcript"])) == ("paused", 9)
    provider.otherwise = says("Done.")
    assert (await resume(gateway, "s", answers="Red."))["status"] == "completed"
    asked = heard(provider.seen[0])
    assert asked.items[0] == ("user", "Summary of the conversation so far:\nEarlier things.")
    assert (list(asked.results.values())[-2:], asked.signatures[-1]) == (["2", "Red."], SIGNATURE)
    assert "Likes tea." in asked.items[-1][1]
    await start.stop()


def test_a_sessions_log_of_format_2_opens_and_a_newer_one_is_refused():
    log = (FORMATS / "session_log_2.jsonl").read_bytes()
    first, later, reply = (message.text for message in view_of(Transcript(stored=[log])))
    assert ("Likes tea." in first, "Open daily." in first, later[-5:], reply) == (
        True,
        True,
        "mem_1",
        "Hello.",
    )
    with pytest.raises(Refusal, match="has format 3"):
        Transcript(stored=[log.replace(b'"format":2', b'"format":3')])


@pytest.mark.parametrize("name", ["sqlite_4.sql", "redis_oversight_1.json"])
async def test_approvals_the_audit_log_an_issued_key_and_a_grant(start, tmp_path, redis, provider, name):
    gateway = await start(
        **restore(name, tmp_path, redis), **hosting({"add": {}}, team={"budget": {"usd": "1/day"}})
    )
    assert await audited(gateway, "action", "by") == [
        ("approval.requested", None),
        ("approval.requested", None),
        ("approval.approved", "admin.key"),
        ("guardrail.blocked", None),
        ("key.issued", "admin.key"),
        ("budget.granted", "admin.key"),
    ]
    limits = (await gateway.send("/v1/usage", key="sk-" + "0" * 48)).json["limits"]
    assert [(each["limit"], each["amount"]) for each in limits] == [
        ("key:a/new:requests/min", 5),
        ("team:a:usd/day", 3),
    ]
    (waiting,) = await pending(gateway)
    await decide(gateway, waiting["id"])
    provider.otherwise = says("Done.")
    assert (await resume(gateway, "s"))["status"] == "completed"
    assert heard(provider.seen[0]).last_results == ['8\n[An approver changed the arguments to {"a":7}]', "3"]
    await start.stop()
