"""`workers: N`: a supervisor that owns the ports, and the worker processes that serve them.

`supervisor.py` runs in the first process, with a `WorkerProcess` for each worker, and `__main__.py` runs in
each worker. `protocol.py` is what the one sends to the other.
"""
