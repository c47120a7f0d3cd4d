"""Creates the files that the commands under test read."""

import shutil

from tests.golden.support import DATA_DIRECTORY, write_yaml


def copy_data(directory):
    shutil.copytree(DATA_DIRECTORY, directory, dirs_exist_ok=True)
    # A fingerprint covers this file's bytes. The suffix keeps formatters from changing them.
    (directory / "checks.py.txt").rename(directory / "checks.py")


def install_plugin(directory):
    """Installs `plugin.py` as a distribution. Returns the directory to put in PYTHONPATH."""
    metadata_directory = directory / "site-packages" / "plugin-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    shutil.copy(DATA_DIRECTORY / "plugin_entry_points.txt", metadata_directory / "entry_points.txt")
    shutil.copy(DATA_DIRECTORY / "plugin.py", metadata_directory.parent)
    return str(metadata_directory.parent)


def write_topology(path, gate, **settings):
    topics = {role: f"{gate}.{role}" for role in ("source", "clean", "quarantine")}
    write_yaml(path, {"gate": gate, **topics, **settings})


def write_orders_topology(directory, gate, webhook_url):
    """Writes `gate.yaml`, which uses every feature that stores data, and the files that it names."""
    for name in ("primary", "secondary"):
        write_yaml(directory / f"{name}.yaml", {"type": "webhook", "url": f"{webhook_url}/{name}"})
    write_yaml(directory / "lineage.yaml", {"openlineage": {"url": f"{webhook_url}/lineage"}})
    write_yaml(directory / "prices.yaml", {"fields": {"price": {"min": 0}}})
    (directory / "prices.jsonl").write_text('{"price": 1}\n{"price": -1}\n')
    check = {"source": "prices.jsonl", "rules": "prices.yaml"}
    write_topology(
        directory / "gate.yaml",
        gate,
        rules="orders.yaml",
        notify=["primary.yaml", "secondary.yaml"],
        lineage="lineage.yaml",
        validation={"requests": f"{gate}.requests", "responses": f"{gate}.responses", "partitions": 1},
        scheduled={"manual": check, "yearly": check | {"cron": "0 0 1 1 *", "max_fail_rate": "100%"}},
    )
