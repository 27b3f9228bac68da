"""The Scallion gateway.

Its public surface is the `scallion` command (`gateway.cli:main`), its config, its routes, and `gateway.host`
for running agents in your own program. Every other module is internal. Importing this package loads nothing.
"""
