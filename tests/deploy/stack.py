"""A worker configured by the Helm chart, with Prometheus and Alertmanager configured as in the Compose file."""

import json
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.artifacts import ALERT_RULES_PATH, ROOT, read_yaml, render_chart
from tests.harness import Gate, Worker, wait_until
from tests.services.alertmanager import Alertmanager, run_alertmanager
from tests.services.prometheus import Prometheus, run_prometheus

MOUNT_ROOT = "/etc/streamdq"


@dataclass
class MonitoringStack:
    worker: Worker
    prometheus: Prometheus
    alertmanager: Alertmanager
    impressions_gate: Gate

    def get_alerts(self, gate):
        return [alert for alert in self.alertmanager.get_firing_alerts() if alert["labels"].get("gate") == gate.name]


@contextmanager
def run_monitoring_stack(environment, *extra_gates):
    """Runs `extra_gates` and the example ad-impressions gate, which gets unique gate and topic names."""
    impressions_gate = environment.create_gate((ROOT / "rules/ad-impressions.yaml").read_text(), partition_count=6)
    values = {"kafka": environment.broker.address, "envFromSecrets": ["secret"], "topologies": {}, "rules": {}}
    values["sinks"] = {"ads-oncall.yaml": (ROOT / "sinks/ads-oncall.yaml").read_text()}
    for gate in (impressions_gate, *extra_gates):
        default_settings = read_yaml(ROOT / "topologies/ad-impressions.yaml") if gate is impressions_gate else {}
        topology_settings = default_settings | read_yaml(gate.topology_path)
        topology_settings["rules"] = f"../rules/{gate.rules_path.name}"
        values["topologies"][gate.topology_path.name] = json.dumps(topology_settings)
        values["rules"][gate.rules_path.name] = gate.rules_path.read_text()
    manifests = render_chart(values)
    with ExitStack() as exit_stack:
        alertmanager = exit_stack.enter_context(run_alertmanager(settings=read_yaml(ROOT / "deploy/alertmanager.yml")))
        secrets = {"secret": {"STREAMDQ_REDIS": environment.redis_server.url, "ALERTMANAGER_URL": alertmanager.url}}
        environment.workers.append(worker := _create_pod_worker(manifests, secrets, environment.directory))
        worker.start()
        prometheus_settings = read_yaml(ROOT / "deploy/prometheus.yml") | {"rule_files": [str(ALERT_RULES_PATH)]}
        _set_static_target(prometheus_settings["scrape_configs"], worker._env["STREAMDQ_HTTP"])
        _set_static_target(prometheus_settings["alerting"]["alertmanagers"], alertmanager.url.removeprefix("http://"))
        prometheus = exit_stack.enter_context(run_prometheus(prometheus_settings))
        worker.wait_until_ready()
        wait_until(lambda: prometheus.run_query("streamdq_records_total"), "Prometheus has scraped the worker")
        yield MonitoringStack(worker, prometheus, alertmanager, impressions_gate)


def _set_static_target(jobs, address):
    [job] = jobs
    job["static_configs"] = [{"targets": [address]}]


def _create_pod_worker(manifests, secrets, mount_directory):
    """Emulates the kubelet, with the volumes under `mount_directory`. Unlike a pod, the worker listens on loopback."""
    pod = manifests["Deployment", "ads-streamdq"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    mount_paths = {
        mount["name"]: mount["mountPath"].replace(MOUNT_ROOT, str(mount_directory))
        for mount in container["volumeMounts"]
    }
    for volume in pod["volumes"]:
        if "configMap" in volume:
            config_map = manifests["ConfigMap", volume["configMap"]["name"]]
            _write_config_map_volume(config_map["data"], Path(mount_paths[volume["name"]]))
    variables = {}
    for source in container["envFrom"]:
        variables |= secrets[source["secretRef"]["name"]]
    variables |= {variable["name"]: variable["value"] for variable in container["env"]}
    command = container["command"] + container["args"]
    program, *arguments = (argument.replace(MOUNT_ROOT, str(mount_directory)) for argument in command)
    return Worker([Path(sys.executable).with_name(program), *arguments], mount_directory, variables)


def _write_config_map_volume(files, mount_path):
    """In a ConfigMap's volume, each file is a symlink through `..data`."""
    (mount_path / "..1").mkdir(parents=True)
    (mount_path / "..data").symlink_to("..1")
    for name, text in files.items():
        (mount_path / "..1" / name).write_text(text)
        (mount_path / name).symlink_to(f"..data/{name}")
