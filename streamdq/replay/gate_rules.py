"""Compares a replay's rules with those that the gate last reported."""

from streamdq.config.topology import Topology
from streamdq.core.errors import StreamdqError
from streamdq.core.transform.masks import MASK_KEY_VARIABLE
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.status import MaskStatus, read_mask_status, read_statuses
from streamdq.replay.messages import Request, Result

_OVERRIDE_OPTION = "--allow-different-rules (over HTTP, 'allow_different_rules')"


def verify_gate_rules(cluster: Cluster, topology: Topology, request: Request, result: Result) -> str | None:
    """Return the fingerprint of the gate's rules, if it is known. Refuse other rules unless `request` allows them."""
    if request.allow_different_rules and not request.reason:
        raise StreamdqError(f"{_OVERRIDE_OPTION} needs a reason, which is kept in the ledger")
    gate, fingerprint = topology.settings.gate, topology.rules.fingerprint
    status = read_statuses(cluster).get(gate)
    # An observe-only gate of the same name has no clean topic, and its rules reject nothing.
    if status is None or status.clean is None or status.rules_fingerprint is None:
        result.notes.append(f"{gate} has not reported its rules, so they could not be compared with these.")
        return None
    _verify_gate_masks(cluster, topology, request)
    if status.rules_fingerprint != fingerprint:
        difference = (
            f"rules ({fingerprint}) differ from those that {gate} ran at "
            f"{status.reported_at:%Y-%m-%d %H:%M:%S} UTC ({status.rules_fingerprint})"
        )
        remedy = f"deploy them first, use the gate's, or set {_OVERRIDE_OPTION} with a reason"
        if request.allow_different_rules:
            result.notes.append(f"These {difference}.")
        elif request.dry_run:
            result.notes.append(f"These {difference}. To release records, {remedy}.")
        else:
            raise StreamdqError(f"these {difference}, so they could release records that the gate rejects; {remedy}")
    return status.rules_fingerprint


def _verify_gate_masks(cluster: Cluster, topology: Topology, request: Request) -> None:
    """No option allows a replay to write a value that the gate would mask."""
    gate = topology.settings.gate
    own_masks, gate_masks = MaskStatus.from_rules(topology.rules), read_mask_status(cluster, gate)
    if own_masks.key_id and gate_masks.key_id not in (None, own_masks.key_id):
        raise StreamdqError(
            f"{MASK_KEY_VARIABLE} differs from the key of {gate}, so the hashes would not match its own"
        )
    missing_settings = [setting for setting in gate_masks.settings if setting not in own_masks.settings]
    if missing_settings and not request.dry_run:
        raise StreamdqError(
            f"these rules lack {', '.join(missing_settings)}, which {gate} applies, so they could release unmasked "
            "values; use the gate's masks, or deploy these rules first"
        )
