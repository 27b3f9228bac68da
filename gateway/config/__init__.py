"""The config file: its schema, how it is read, and what makes it valid.

`load` takes a file through these steps, and reports every error that it finds with its line and column:

1. `document` parses the YAML into a tree of text.
2. `convert` turns the tree into the sections of `schema`, with the parsers in `values`.
3. `presets` fills in what each provider leaves to its preset.
4. `checks` tests the sections against each other.

`layers` is the registry of the layers that a `stack` can name. Loading opens no connection, and imports
none of the user's code: `gateway.runtime` does that when it builds from the config.
"""

from gateway.config.errors import ConfigError
from gateway.config.load import Loaded, load

__all__ = ["ConfigError", "Loaded", "load"]
