"""The admin listener's routes. Each module has a list `ROUTES`, and `app.py` serves them all."""
