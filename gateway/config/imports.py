"""Finds a user's `module:attribute`, beside the config first."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


def resolve(name: str, folder: Path) -> Any:
    module, _, attribute = name.partition(":")
    top = module.partition(".")[0]
    # Last on the path, so that the user's files can import each other but shadow nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    if (local := PathFinder.find_spec(top, [str(folder)])) is not None:
        usual = importlib.util.find_spec(top)
        if usual is None or usual.origin != local.origin:
            module = f"{_package_for(folder)}.{module}"
    return reduce(getattr, attribute.split("."), importlib.import_module(module))


def resolve_function(name: str, folder: Path) -> Callable[..., Any]:
    found: Callable[..., Any] = resolve(name, folder)
    if not callable(found) or isinstance(found, type):
        raise ValueError("it is not a function")
    return found


def _package_for(folder: Path) -> str:
    """A private package over the folder, for a file whose own name is taken, such as `middleware.py`."""
    name = f"_beside_config_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name
