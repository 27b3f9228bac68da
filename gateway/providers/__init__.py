"""Providers and their models: targets, circuit breakers and prices."""
