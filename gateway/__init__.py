"""The Scallion gateway. Its public surface is the `scallion` command, its config and its routes."""
