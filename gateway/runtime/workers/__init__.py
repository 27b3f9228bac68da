"""`workers: N`: a supervisor that owns the ports, and the processes that serve them."""
