"""The layers of a turn and of its tool calls."""
