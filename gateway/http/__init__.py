"""The listeners, and everything between a client's socket and a compiled chain."""
