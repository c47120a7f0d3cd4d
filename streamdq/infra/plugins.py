"""Loads the plug-ins that streamdq and other packages register under the `streamdq.*` entry points."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from streamdq.core.errors import ConfigError, format_suggestion


def list_plugin_names(plugin_type: str) -> list[str]:
    return sorted(_get_entry_points(plugin_type).names)


def load_plugin(plugin_type: str, name: str) -> Any:
    """Import only the plug-in `name`, so that a broken or slow plug-in affects only its users."""
    installed_names = list_plugin_names(plugin_type)
    if name not in installed_names:
        installed_hint = f"; there are {', '.join(installed_names)}" if installed_names else "; none is installed"
        raise ConfigError(f"unknown {plugin_type} '{name}'{format_suggestion(name, installed_names) or installed_hint}")
    try:
        return _get_entry_points(plugin_type)[name].load()
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"the {plugin_type} '{name}' is installed but failed to load: {error!r}") from error


def load_function(
    plugin_type: str,
    reference: str,
    base_directory: Path = Path(),
    read_file: Callable[[Path], bytes] = Path.read_bytes,
) -> Callable[..., Any]:
    """`reference` is `file.py:function`, relative to `base_directory`, or an entry point of `plugin_type`."""
    file, _, name = reference.rpartition(":")
    if file.endswith(".py"):
        members = vars(_load_module(base_directory / file, read_file))
        if name not in members:
            raise ConfigError(f"{base_directory / file} has no function '{name}'{format_suggestion(name, members)}")
        target = members[name]
    elif file or name.endswith(".py"):
        raise ConfigError("must be file.py:function, or the name of an entry point")
    else:
        target = load_plugin(plugin_type, name)
    if not callable(target):
        raise ConfigError(f"{reference} is not a function")
    return target  # type: ignore[no-any-return]


def describe_exception(error: BaseException) -> str:
    """Describe an exception from user code in one line."""
    try:
        text = " ".join(str(error).split())
    except Exception:  # the exception's `__str__` is also user code
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _load_module(path: Path, read_file: Callable[[Path], bytes]) -> ModuleType:
    """Execute a file unless it is unchanged, so that its functions share state. An edit replaces its module."""
    try:
        source = read_file(path)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    file = str(path.resolve())
    name = f"streamdq_file_{hashlib.sha256(ascii(file).encode()).hexdigest()[:16]}"
    if getattr(sys.modules.get(name), "__source__", None) != source:
        module = sys.modules[name] = ModuleType(name)  # dataclasses and pickle look a module up while it runs
        vars(module).update(__file__=file, __source__=source)
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            lines = [f":{frame.lineno}" for frame in extract_tb(error.__traceback__) if frame.filename == file]
            raise ConfigError(f"{path}{''.join(lines[-1:])} failed to import: {describe_exception(error)}") from error
    return sys.modules[name]


def _get_entry_points(plugin_type: str) -> EntryPoints:
    return _read_entry_points().select(group=f"streamdq.{plugin_type}s")


@cache
def _read_entry_points() -> EntryPoints:
    return EntryPoints(entry_point for entry_point in entry_points() if entry_point.group.startswith("streamdq."))
