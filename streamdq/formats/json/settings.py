from typing import Literal, override

from streamdq.core.formats.base import Format
from streamdq.formats.json.codec import JsonFormat
from streamdq.formats.settings import FormatSettings, create_registry_framed_format
from streamdq.infra.connections import Connections


class JsonSettings(FormatSettings):
    """One JSON object per record."""

    framing: Literal["none", "registry"] = "none"
    """With `registry`, a record must carry the id of a registered JSON schema. It is not validated against it."""

    @override
    def open(self, connections: Connections) -> Format:
        if self.framing == "none":
            return JsonFormat()
        return create_registry_framed_format(connections, "JSON", lambda schema: lambda indexes: JsonFormat())
