"""The request record, and what reads it."""
