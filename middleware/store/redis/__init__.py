"""The store for many processes. Its rules are in `lua/`, and run inside Redis.

For the ledger, `store` is the interface. `ledger` keeps this replica's reservations and gathers `changes`
into a batch, and `batcher` sends each batch exactly once. `specs` describes counters to the Lua.
`sessions`, `oversight` and `cache` each have a script of their own. All of them talk through a `client`.
"""
