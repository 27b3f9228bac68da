"""The admin listener's routes, and the register of what they issue and grant."""
