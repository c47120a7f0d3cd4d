"""Jars from Maven Central, fetched once and kept in the user's cache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.services.server import ServiceUnavailableError

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamdq"

POM_TEMPLATE = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>streamdq</groupId><artifactId>jars</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>"""
DEPENDENCY_TEMPLATE = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"


def resolve_classpath(*artifacts: str) -> str:
    """The Java class path for `group:name:version` artifacts and all that they depend on."""
    jar_directory = CACHE_DIRECTORY / "+".join(artifact.split(":", 1)[1].replace(":", "-") for artifact in artifacts)
    if not jar_directory.exists():
        _fetch_jars(artifacts, jar_directory)
    return str(jar_directory / "*")


def _fetch_jars(artifacts: tuple[str, ...], jar_directory: Path) -> None:
    if not shutil.which("mvn"):
        raise ServiceUnavailableError("Kafka's jars come through Maven: install Maven 3.10 or start Docker")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    # The directory is renamed into place atomically, so an interrupted download never looks complete.
    with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
        dependencies = "".join(DEPENDENCY_TEMPLATE.format(*artifact.split(":")) for artifact in artifacts)
        Path(temporary_directory, "pom.xml").write_text(POM_TEMPLATE.format(dependencies))
        command = ["mvn", "--batch-mode", "--quiet", COPY_DEPENDENCIES_GOAL, "-DoutputDirectory=jars"]
        result = subprocess.run(
            command, cwd=temporary_directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if result.returncode:
            cause = result.stdout.strip().partition("\n")[0]
            raise ServiceUnavailableError(
                f"Maven could not fetch {artifacts[0]}; check the network or start Docker: {cause}"
            )
        if not jar_directory.exists():  # a concurrent run may have created it
            Path(temporary_directory, "jars").rename(jar_directory)
