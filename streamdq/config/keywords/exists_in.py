"""The keyword that looks a value up in another topic. Its settings name a format, which `core` cannot open."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from streamdq.core.formats.base import Format
from streamdq.core.kafka_names import TopicName
from streamdq.core.paths import Path
from streamdq.core.rules.base import Scope
from streamdq.core.rules.reference import Reference
from streamdq.core.rules.unique import Window
from streamdq.core.settings import Settings, prefix_config_errors
from streamdq.core.units import Duration
from streamdq.formats.settings import FormatSettings, parse_format_settings
from streamdq.infra.connections import Connections


class ExistsInSettings(Settings):
    topic: TopicName
    """The topic that must have the value."""
    field: Annotated[str, Field(min_length=1)] | None = None
    """The path of the value in that topic. By default, the path of this field."""
    within: Window
    """How long before this record the other one may be."""
    wait: Duration = Field("30s", validate_default=True)
    """How long after this record the other one may be."""
    format: Any = None
    """The format of that topic, as in a topology file. By default, the gate's."""


class ExistsIn(Reference):
    """Another topic has a record with this value, from `within` before this record to `wait` after it."""

    setting: ClassVar[Any] = ExistsInSettings

    def __init__(self, setting: ExistsInSettings, scope: Scope) -> None:
        with prefix_config_errors("field"):
            path = scope.columns[0].path if setting.field is None else Path.from_text(setting.field)
        super().__init__(setting.topic, path, setting.within, setting.wait, scope)
        self.format_settings: FormatSettings | None = None
        if setting.format is not None:
            with prefix_config_errors("format"):
                self.format_settings = parse_format_settings(setting.format, scope.surroundings.base_directory)
            self.format_key = repr(setting.format)


def open_referenced_format(gate_format: FormatSettings, connections: Connections, reference: Reference) -> Format:
    assert isinstance(reference, ExistsIn)
    return (reference.format_settings or gate_format).open(connections)
