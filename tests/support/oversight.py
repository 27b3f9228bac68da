"""For tests of guardrails and approvals. The credentials are made up, and split to spare scanners."""

from tests.support.gateway import ADMIN_KEY, NO_RETRY

SECRET = "sk-" + "proj-" + "Zq7Lm2Xv9Rt4Kp8Wn3Yb6Hd1"
PRIVATE_KEY = (
    "-----BEGIN RSA "
    + "PRIVATE KEY-----\n"
    + "TWFkZSB1cA/+ 0123\n" * 12
    + "-----END RSA "
    + "PRIVATE KEY-----"
)
BY_WORD = "tests.support.checks:by_word"


def guarded(check="secrets", *, after=(), **options):
    """The org's `stack`, with one guardrail."""
    return {"stack": ["metrics", {"guardrail": {"check": check, **options}}, *after, *NO_RETRY[1:]]}


async def admin(gateway, path, body=None, key=ADMIN_KEY):
    return await gateway.send(f"{gateway.admin_url}/admin/{path}", body, key=key)


async def pending(gateway):
    return (await admin(gateway, "approvals")).json["approvals"]


async def decide(gateway, name, decision="approve", key=ADMIN_KEY, **fields):
    return await admin(gateway, f"approvals/{name}", {"decision": decision, **fields}, key)


async def audited(gateway, *names):
    """The oldest first: each entry's action, or these fields of it."""
    entries = (await admin(gateway, "audit?limit=1000")).json["entries"][::-1]
    return [tuple(map(entry.get, names)) if names else entry["action"] for entry in entries]
