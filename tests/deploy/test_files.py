"""Static checks of the Helm chart, the Compose file and the documented metrics."""

import json
import re
import shlex

import kubernetes_validate
import pytest

from streamdq.infra import metrics
from tests.deploy.artifacts import (
    ALERT_RULES_PATH,
    CHART_DIRECTORY,
    DASHBOARD_PATHS,
    ROOT,
    read_yaml,
    render_chart,
    run_tool,
)

MINIMAL_VALUES = {"kafka": "kafka:9092", "topologies": {"a.yaml": "gate: a"}}
FULL_VALUES = MINIMAL_VALUES | {
    "image": {"repository": "example.com/streamdq", "tag": "1", "pullSecrets": ["pull"]},
    "existingRulesConfigMap": "rules",
    "envFromSecrets": ["connections"],
    "tokensFromSecret": "tokens",
    "filesFromSecret": "certificates",
    "env": {"STREAMDQ_KAFKA_CONFIG": "/etc/streamdq/secrets/kafka.properties"},
    "extraArgs": ["--log-level", "debug"],
    "serviceAccountName": "gate",
    "podLabels": {"team": "ads"},
    "podAnnotations": {"note": "a: b"},
    "nodeSelector": {"pool": "data"},
    "tolerations": [{"operator": "Exists"}],
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"enabled": True},
    "dashboards": {"enabled": True},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}
CUSTOM_KINDS = {"ServiceMonitor", "PrometheusRule", "ScaledObject"}  # Kubernetes has no schemas for these
OPERATIONS_DOC = (ROOT / "docs/operations.md").read_text()


@pytest.mark.parametrize(
    ("values", "kubernetes_version"), [(MINIMAL_VALUES, "1.27"), (FULL_VALUES, "1.36")], ids=["minimal", "full"]
)
def test_the_chart_lints_and_its_manifests_satisfy_the_schemas_of_kubernetes(values, kubernetes_version):
    run_tool("helm", "lint", "--strict", CHART_DIRECTORY, "--values", "-", stdin=json.dumps(values))
    manifests = render_chart(values)
    assert {kind for kind, _ in manifests} >= {"Deployment", "Service", "ConfigMap", "PodDisruptionBudget"}
    for (kind, _), manifest in manifests.items():
        if kind not in CUSTOM_KINDS:
            kubernetes_validate.validate(manifest, kubernetes_version, strict=True)


def test_the_chart_includes_the_alerts_and_dashboards_unchanged():
    manifests = render_chart(FULL_VALUES)
    assert manifests["PrometheusRule", "ads-streamdq"]["spec"] == read_yaml(ALERT_RULES_PATH)
    dashboard_data = manifests["ConfigMap", "ads-streamdq-dashboards"]["data"]
    assert dashboard_data == {f"streamdq-{path.name}": path.read_text() for path in DASHBOARD_PATHS}


def test_the_autoscaler_has_a_valid_query_and_the_deployment_sets_no_replicas():
    manifests = render_chart(FULL_VALUES)
    [trigger] = manifests["ScaledObject", "ads-streamdq"]["spec"]["triggers"]
    rules = {"groups": [{"name": "scaler", "rules": [{"record": "lag", "expr": trigger["metadata"]["query"]}]}]}
    run_tool("promtool", "check", "rules", "/dev/stdin", stdin=json.dumps(rules))
    assert "replicas" not in manifests["Deployment", "ads-streamdq"]["spec"]


def test_a_new_topology_replaces_the_pods_and_new_rules_do_not():
    def render_pod_template(**values):
        return render_chart(MINIMAL_VALUES | values)["Deployment", "ads-streamdq"]["spec"]["template"]

    default_template = render_pod_template()
    assert render_pod_template(topologies={"a.yaml": "gate: b"}) != default_template
    assert render_pod_template(rules={"a.yaml": "fields: {}"}, lib={"b.yaml": "fields: {}"}) == default_template


def test_included_files_are_mounted_beside_the_rules():
    manifests = render_chart(MINIMAL_VALUES | {"lib": {"device.yaml": "fields: {}"}})
    pod = manifests["Deployment", "ads-streamdq"]["spec"]["template"]["spec"]
    assert {"name": "lib", "mountPath": "/etc/streamdq/lib", "readOnly": True} in pod["containers"][0]["volumeMounts"]
    [volume] = [volume for volume in pod["volumes"] if volume["name"] == "lib"]
    assert manifests["ConfigMap", volume["configMap"]["name"]]["data"] == {"device.yaml": "fields: {}"}


def test_the_documented_install_command_renders():
    command = re.search(r"^helm install (.*?[^\\])$", OPERATIONS_DOC, re.MULTILINE | re.DOTALL)[1].replace("\\\n", "")
    assert "unique_within" in run_tool("helm", "template", *shlex.split(command))


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"kafka": "kafka:9092"}, "topologies needs at least one file"),
        (MINIMAL_VALUES | {"kafka": ""}, "kafka needs the bootstrap servers"),
        (MINIMAL_VALUES | {"replicaz": 3}, "replicaz"),
        (MINIMAL_VALUES | {"rules": {"../a.yaml": ""}}, "../a.yaml"),
        (FULL_VALUES | {"rules": {"a.yaml": ""}}, "not both"),
        (FULL_VALUES | {"serviceMonitor": {"enabled": False}}, "enable that too"),
    ],
)
def test_the_chart_rejects_invalid_values(values, expected_error):
    command = ["helm", "template", "ads", CHART_DIRECTORY, "--values", "-"]
    assert expected_error in run_tool(*command, stdin=json.dumps(values), expected_status=1)


def test_compose_has_pinned_images_health_checks_loopback_ports_and_files_that_exist():
    services = json.loads(run_tool("docker-compose", "config", "--format", "json"))["services"]
    assert len(services) == 8
    for name, service in services.items():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert "healthcheck" in service or name == "traffic"
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        bind_mounts = [volume for volume in service.get("volumes", []) if volume["type"] == "bind"]
        assert all((ROOT / mount["source"]).exists() for mount in bind_mounts)


def test_the_docs_list_every_metric_with_its_labels():
    declared = {}
    for metric in vars(metrics).values():
        if hasattr(metric, "collect") and not isinstance(metric, type) and metric is not metrics.REGISTRY:
            [family] = metric.collect()
            labels = set(getattr(metric, "_labelnames", ())) - {"gate"}
            declared[family.name + "_total" * (family.type == "counter")] = family.type, labels
    rows = re.findall(r"^\| `(streamdq_\w+)` \| (\w+) \|(.*?)\|", OPERATIONS_DOC, re.MULTILINE)
    assert {name: (metric_type, set(re.findall(r"\w+", labels))) for name, metric_type, labels in rows} == declared


def test_the_image_uses_the_project_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"ARG PYTHON_VERSION={version}\n" in (ROOT / "Dockerfile").read_text()
