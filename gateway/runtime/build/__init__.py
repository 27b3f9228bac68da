"""Builds stacks, agents and routes from a config."""
