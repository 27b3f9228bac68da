"""Hosted agents: from the config to running ones, and their model calls."""
