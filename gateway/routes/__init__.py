"""What each path of the two listeners does.

Each module lists its own routes. `inference.py` serves those of the traffic listener, and `admin/app.py`
those of the admin listener. Both authenticate the caller before a handler runs.
"""
