"""What the dialects share: the base classes that each one fills in, and the neutral conversation model.

Nothing here imports a dialect's folder or the registry.
"""
