"""How the gateway proves who it is to a provider. `base.py` is the contract, and each other file is one way.

Nothing here knows of the config, the dialects or the connections.
"""
