"""The store for many processes. The rules of the ledger are in `lua/`, and run inside Redis."""
