"""Options that several commands share."""

import functools
import getpass
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import click

from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections

type Callback = Callable[..., Any]


def parse_duration_option(text: str) -> int:
    """Return the duration in milliseconds."""
    from streamdq.core.units import parse_duration

    return parse_duration(text)


def parse_ratio_option(text: str) -> float:
    from streamdq.core.units import parse_fraction

    return parse_fraction(text)


def parse_time_option(text: str) -> int:
    """Return epoch milliseconds for an ISO 8601 time, or for a duration before now."""
    try:
        if text[-1:].islower():
            return get_now_ms() - parse_duration_option(text)
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("must be a time, such as 2026-01-31T09:00Z, or a duration before now, such as 2h") from None
    return round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000)


def describe_option(metavar: str | None, help_text: str, **settings: Any) -> dict[str, Any]:
    """Return the keyword arguments of `click.option` for one option of a group."""
    return {"metavar": metavar, "help": help_text, **settings}


def group_options(parameter: str, factory: Callback, **options: dict[str, Any]) -> Callable[[Callback], Callback]:
    """Return a decorator that adds `options` to a command, which receives `factory(**values)` as `parameter`."""

    def add_options(command: Callback) -> Callback:
        @functools.wraps(command)
        def invoke_command(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in options}
            return command(**arguments, **{parameter: factory(**values)})

        for name, settings in reversed(options.items()):
            click.option(f"--{name.replace('_', '-')}", **settings)(invoke_command)
        return invoke_command

    return add_options


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a container's user ID often has no name
        raise click.UsageError("the current user has no name; pass one with --by") from None


add_connection_options = group_options(
    "connections",
    Connections.from_environment,
    kafka=describe_option("HOST:PORT", "Kafka's bootstrap servers. [env: STREAMDQ_KAFKA]"),
    kafka_config=describe_option("FILE", "librdkafka properties, for TLS and SASL. [env: STREAMDQ_KAFKA_CONFIG]"),
    redis=describe_option("URL", "The Redis server, for uniqueness and look-ups. [env: STREAMDQ_REDIS]"),
    registry=describe_option("URL", "The schema registry. [env: STREAMDQ_REGISTRY]"),
    registry_config=describe_option("FILE", "Registry credentials and TLS settings. [env: STREAMDQ_REGISTRY_CONFIG]"),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
by_option = click.option("--by", metavar="NAME", default=_get_user_name, help="The user to record. [default: you]")
reason_option = click.option("--reason", required=True, metavar="TEXT", help="The reason to record with this action.")
