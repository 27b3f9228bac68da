"""Rules, counters and reservations. Nothing here does I/O."""
