"""Sink files: each has a `type` and the settings of that sink type."""

from pathlib import Path

from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.errors import ConfigError
from streamdq.core.settings import Settings, prefix_config_errors
from streamdq.infra import plugins
from streamdq.sinks.base import Sink


class SinkFile(Settings):
    """A destination for alerts. The other keys depend on `type`."""

    type: str


def load_sink(path: Path) -> Sink:
    with open_yaml_file(path) as data:
        if not isinstance(data, dict) or not isinstance(data.get("type"), str):
            raise ConfigError(f"a sink needs a type: {', '.join(plugins.list_plugin_names('sink'))}")
        with prefix_config_errors("type"):
            sink_class: type[Sink] = plugins.load_plugin("sink", data.pop("type"))
        return sink_class.model_validate(data, context={"base_directory": path.parent})
