"""Turn layers that kill their process just before or just after the write that the input numbers."""

import os
import signal
from itertools import count


def _killing(moment):
    async def layer(ctx, next):
        sessions, numbers = ctx.run.host.sessions, count(1)
        write = type(sessions)._write

        async def fatal_write(writes):
            fatal = any(each.chunk for each in writes) and str(numbers.__next__()) == ctx.input
            verdicts = None if fatal and moment == "before" else await write(sessions, writes)
            if fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return verdicts

        if not ctx.run.begun:
            sessions._write = fatal_write
        return await next(ctx)

    return layer


before, after = _killing("before"), _killing("after")
