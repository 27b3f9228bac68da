"""Stores as the first release of each format wrote them."""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "middleware/store/formats"


def restore(name, tmp_path, redis):
    """Returns the config's `store`."""
    text = (FORMATS / name).read_text()
    if name.startswith("sqlite"):
        with closing(sqlite3.connect(tmp_path / "scallion.db")) as connection:
            connection.executescript(text)
    for command in json.loads(text) if name.startswith("redis") else ():
        redis.do(*map(base64.b64decode, command))
    return {"store": redis.url} if name.startswith("redis") else {}
