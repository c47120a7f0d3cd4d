"""The permissions that docs/security.md lists. Tests grant these and no others."""

import re
from pathlib import Path

_SECURITY_DOC_PATH = Path(__file__).parents[3] / "docs" / "security.md"


def _parse_table_rows(heading):
    section = _SECURITY_DOC_PATH.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip().replace("\\|", "|") for cell in row] for row in rows[2:]]


def _extract_code_spans(cell):
    return re.findall("`(.+?)`", cell)


def load_kafka_acls(gate):
    """Return the documented ACLs by command, each as (resource type, resource name, operation)."""
    topics = {"SOURCE": gate.source, "CLEAN": gate.clean, "QUARANTINE": gate.quarantine}
    topics |= {"REQUESTS": f"{gate.name}.requests", "RESPONSES": f"{gate.name}.responses"}
    acls, commands = {}, []
    for command_cell, resource_type, name_cell, operations in _parse_table_rows("Kafka ACLs"):
        commands = _extract_code_spans(command_cell) or commands  # an empty cell continues the previous row
        [name] = _extract_code_spans(name_cell)
        for command in commands:
            acls.setdefault(command, []).extend(
                (resource_type, topics.get(name, name), operation) for operation in operations.split(", ")
            )
    return acls


def load_redis_acl_rules(set_key):
    rules = " ".join(
        code for _, cell in _parse_table_rows("Redis permissions") for code in _extract_code_spans(cell) if "+" in code
    )
    return rules.replace("SET", set_key).split()
