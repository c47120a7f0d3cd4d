"""Lineage files, which set the destination of OpenLineage events."""

from pathlib import Path

from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.settings import Settings
from streamdq.sinks.lineage.settings import Catalogue


class LineageFile(Settings):
    openlineage: Catalogue


def load_lineage(path: Path) -> Catalogue:
    with open_yaml_file(path) as data:
        return LineageFile.model_validate(data).openlineage
