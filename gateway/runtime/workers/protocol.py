"""What a supervisor writes to a worker's standard input: a `WorkerSetup` as a line of JSON, then commands.

Each command is one byte. The end of the input means that the supervisor has died, and the worker then drains.
"""

import msgspec

RELOAD = b"r"
DRAIN_WITHOUT_DELAY = b"."
FORCE_STOP = b"!"


class WorkerSetup(msgspec.Struct, kw_only=True):
    """All that a worker needs to start."""

    config_path: bytes
    config_source: bytes
    """The last config that was good. By the time that a worker is replaced, the file may hold a bad one."""
    traffic_descriptors: list[int]
    """The listening sockets that all the workers share."""
    admin_descriptors: list[int]
    """The worker's own admin socket, on loopback, for the supervisor to call."""
