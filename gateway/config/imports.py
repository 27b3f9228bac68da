"""Imports the user's own code, which the config names as `module:attribute`.

A file beside the config is preferred to an installed module of the same name, but never replaces that
module for anyone else. Importing runs the user's code, so these functions can raise anything.
"""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


def resolve(reference: str, folder: Path) -> Any:
    """The object that `reference` names. `folder` is the config's."""
    module_name, _, attributes = reference.partition(":")
    # Last on the path, so that the user's files can import each other but shadow nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    if _is_shadowed(module_name, folder):
        module_name = f"{_private_package_for(folder)}.{module_name}"
    found: Any = importlib.import_module(module_name)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def resolve_function(reference: str, folder: Path) -> Callable[..., Any]:
    """As `resolve`, but it raises `ValueError` for a class, or for anything that can't be called."""
    found: Callable[..., Any] = resolve(reference, folder)
    if not callable(found) or isinstance(found, type):
        raise ValueError("it is not a function")
    return found


def _is_shadowed(module_name: str, folder: Path) -> bool:
    """Whether the folder has this module, but a plain import would find another, as for `middleware.py`."""
    top_level_name = module_name.partition(".")[0]
    in_folder = PathFinder.find_spec(top_level_name, [str(folder)])
    if in_folder is None:
        return False
    on_path = importlib.util.find_spec(top_level_name)
    return on_path is None or on_path.origin != in_folder.origin


def _private_package_for(folder: Path) -> str:
    """Registers the folder as a package under a name that nothing else has, and returns that name."""
    name = f"_beside_config_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name
