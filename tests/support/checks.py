"""Users' own checks and layers, for the tests' configs."""

import asyncio

from middleware import Answer, Layer, Refusal
from middleware.guardrails import Verdict
from tests.support.toys import gates, log, thread_gate


def by_word(ctx, subject):
    """Logs each subject, and lets a word in it choose the verdict or the failure."""
    log.append((subject.point, subject.role, subject.kind, subject.tool, subject.text))
    if "forbidden" in subject.text:
        return Verdict.block("It is forbidden")
    if "risky" in subject.text:
        return Verdict.require_approval("It is risky")
    if "crash" in subject.text:
        raise KeyError("a-private-detail")
    if "nonsense" in subject.text:
        return True
    return Verdict.rewrite(subject.text.replace("darn", "gosh"))


async def slow(ctx, subject):
    """Blocks, once the test opens its gate."""
    log.append("checking")
    await gates["check"].wait()
    return Verdict.block("On reflection, no")


def stuck(ctx, subject):
    """Hangs in its thread, where it can't be cancelled."""
    log.append("checking")
    thread_gate.wait(10)


async def set_a(ctx, subject, to):
    """Rewrites the argument `a` of a tool call."""
    await asyncio.sleep(0)
    log.append((subject.point, subject.arguments or subject.text))
    return Verdict.rewrite(subject.arguments | {"a": to}) if subject.kind == "tool_call" else None


def quoting(ctx, subject):
    return Verdict.block(f"I saw {subject.text}")


async def around(ctx, next):
    """A tool layer that sets the argument `b`, and logs both sides of the call."""
    log.append("before")
    ctx.arguments["b"] = 10
    result = await next(ctx)
    log.append(("after", result))
    return result


async def stamped(ctx, next):
    """A tool layer that gives `b` a new value each time that it runs."""
    log.append("stamp")
    ctx.arguments["b"] = log.count("stamp")
    return await next(ctx)


def only_in_a_reply(ctx, subject):
    if subject.point == "output" and "risky" in subject.text:
        return Verdict.require_approval("It is risky")
    return None


def after_the_first(ctx, subject):
    log.append("checked")
    return Verdict.block("Once is enough") if log.count("checked") > 1 else None


async def refusing(text: str):
    # A tool. It has no docstring, which would become its description.
    raise Refusal(text)


class Echo(Layer):
    def before(self, ctx):
        return Answer("Heard.")
