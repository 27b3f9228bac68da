"""The built-in layers of a turn and of its tool calls. `../chains.py` puts them in their order."""
