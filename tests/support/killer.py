"""Turn layers that kill their process just before or just after one write to the session store.

The turn's input is the number of that write, counting from 1.
"""

import os
import signal
from inspect import unwrap

from middleware.store.sessions import Sessions


def _fatal(write, moment, fatal_number):
    number = 0

    async def fatal_write(sessions, writes):
        nonlocal number
        if not any(queued.chunk for queued in writes):
            return await write(sessions, writes)
        number += 1
        is_fatal = number == fatal_number
        if is_fatal and moment == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        accepted = await write(sessions, writes)
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return accepted

    fatal_write.__wrapped__ = write
    return fatal_write


def _killing(moment):
    async def layer(ctx, next):
        if not ctx.run.begun:
            for store in Sessions.__subclasses__():
                store._write = _fatal(unwrap(store._write), moment, int(ctx.input))
        return await next(ctx)

    return layer


before = _killing("before")
after = _killing("after")
