"""The base of every configuration model, and readable errors from pydantic."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from streamdq.core.errors import ConfigError, format_suggestion


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)

    @classmethod
    def get_allowed_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        # This runs first, because a misspelled key would otherwise be reported as a missing key.
        allowed_keys = cls.get_allowed_keys()
        for key in data if isinstance(data, dict) else ():
            if key not in allowed_keys:
                hint = format_suggestion(str(key), allowed_keys) or f"; the keys here are {', '.join(allowed_keys)}"
                raise PydanticCustomError("unknown_key", "unknown key{hint}", {"key": key, "hint": hint})
        return data


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    base_directory: Path = (info.context or {}).get("base_directory", Path())
    return base_directory / path


RelativePath = Annotated[Path, AfterValidator(_resolve_relative_path)]


@contextmanager
def prefix_config_errors(*key_path: str | int) -> Iterator[None]:
    """Prefix `key_path` to the `key_path` of a `ConfigError`, converting a pydantic `ValidationError` to one."""
    try:
        yield
    except ConfigError as error:
        error.key_path = (*key_path, *error.key_path)
        raise
    except ValidationError as error:
        inner_path, message = _describe_first_error(error)
        raise ConfigError(message, (*key_path, *inner_path)) from None


def _describe_first_error(error: ValidationError) -> tuple[tuple[str | int, ...], str]:
    """Return the key path and the message. The message never quotes the input, which may be a secret."""
    first_error = error.errors()[0]
    key_path, context = tuple(key for key in first_error["loc"] if key != "[key]"), first_error.get("ctx", {})
    message = first_error["msg"].removeprefix("Value error, ").replace("Input should", "must").replace("a valid ", "a ")
    match first_error["type"]:
        case "unknown_key":
            return (*key_path, context["key"]), message
        case "missing":
            return key_path[:-1], f"'{key_path[-1]}' is missing"
        case "literal_error":
            choices = re.findall("'([^']*)'", context["expected"])
            return key_path, message + format_suggestion(str(first_error["input"]), choices)
        case "model_type" | "dict_type":
            return key_path, "must be a mapping of keys to values"
        case "path_type":
            return key_path, "must be a file's path"
    return key_path, message
