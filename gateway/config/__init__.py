"""The config file: its schema, how it is read, and what makes it valid."""

from gateway.config.faults import ConfigError
from gateway.config.load import Loaded, load

__all__ = ["ConfigError", "Loaded", "load"]
