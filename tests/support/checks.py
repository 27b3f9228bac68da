"""Users' own checks and layers, for the tests' configs."""

import asyncio

from middleware import Answer, Layer, Refusal
from middleware.guardrails import Verdict
from tests.support.toys import gates, log, thread_gate


def by_word(ctx, subject):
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
    log.append("checking")
    await gates["check"].wait()
    return Verdict.block("On reflection, no")


def stuck(ctx, subject):
    log.append("checking")
    thread_gate.wait(10)


async def set_a(ctx, subject, to):
    await asyncio.sleep(0)
    log.append((subject.point, subject.arguments or subject.text))
    return Verdict.rewrite(subject.arguments | {"a": to}) if subject.kind == "tool_call" else None


def quoting(ctx, subject):
    return Verdict.block(f"I saw {subject.text}")


async def around(ctx, next):
    log.append("before")
    ctx.arguments["b"] = 10
    log.append(("after", result := await next(ctx)))
    return result


async def stamped(ctx, next):
    log.append("stamp")
    ctx.arguments["b"] = log.count("stamp")
    return await next(ctx)


def only_in_a_reply(ctx, subject):
    return (
        Verdict.require_approval("It is risky")
        if subject.point == "output" and "risky" in subject.text
        else None
    )


def after_the_first(ctx, subject):
    log.append("checked")
    return Verdict.block("Once is enough") if log.count("checked") > 1 else None


async def refusing(text: str):
    raise Refusal(text)


class Echo(Layer):
    def before(self, ctx):
        return Answer("Heard.")
