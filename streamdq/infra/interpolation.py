"""`${NAME}` in configuration, which keeps secrets out of files."""

import os
import re

from streamdq.core.errors import ConfigError

_VARIABLE_PATTERN = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^${}]*))?\}")


def interpolate_variables(text: str) -> str:
    """As in a shell, `${NAME:-default}` gives `default` if the variable is unset or empty. `$${NAME}` is literal."""
    try:
        return _VARIABLE_PATTERN.sub(_resolve_variable, text)
    except KeyError as error:
        raise ConfigError(f"the environment variable {error.args[0]} is not set") from None


def escape_variables(text: str) -> str:
    """Return the string that `interpolate_variables` converts to `text`."""
    return _VARIABLE_PATTERN.sub(r"$\g<0>", text)


def _resolve_variable(variable_match: re.Match[str]) -> str:
    escape_prefix, name, default = variable_match.groups()
    if escape_prefix:
        return variable_match[0][1:]
    return os.environ[name] if default is None else os.environ.get(name) or default
