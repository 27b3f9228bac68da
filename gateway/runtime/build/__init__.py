"""Builds the parts of a `ConfigSnapshot` from a config. `snapshot.py` calls the others, in dependency order.

Nothing here opens a connection or changes what is serving, because the config may yet be refused. What can't
be built is recorded in `loaded.errors`, and building goes on where it can, so that every error is reported.
"""
