"""The config file: its schema, how it is read, and what makes it valid."""

from gateway.config.errors import ConfigError
from gateway.config.load import Loaded, load

__all__ = ["ConfigError", "Loaded", "load"]
