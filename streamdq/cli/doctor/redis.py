"""Checks that Redis can store a gate's claims, and estimates their memory use."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from redis import RedisCluster
from redis.exceptions import NoPermissionError

from streamdq.cli.doctor.findings import Finding, format_bytes
from streamdq.config.keywords.lookup import InRedisSet
from streamdq.config.topology import Topology
from streamdq.core.claims import GRACE_PERIOD_MS
from streamdq.core.errors import Unavailable
from streamdq.core.ruleset import RuleSet
from streamdq.infra.redis.connection import connect_redis, translate_redis_errors

BYTES_PER_ID = 105  # Redis 7.0 uses 89 to 105, with the maximum just after a hash has doubled its table
_PROBE_KEY = "streamdq:v1:{doctor}:probe"
# The commands that claims need, with valid arguments for the ACL check. None of them is executed.
_REQUIRED_COMMANDS = {
    **{name: [_PROBE_KEY] for name in ("del", "exists", "hvals", "unlink")},
    **{name: [_PROBE_KEY, "0"] for name in ("expire", "hdel", "hmget", "zrem")},
    **{name: [_PROBE_KEY, "0", "0"] for name in ("hset", "zadd", "zrange")},
    **{"evalsha": ["", "0"], "info": [], "script|load": [""], "time": []},
}
REQUIRED_ACL = " ".join(
    ["~streamdq:*", *(f"+{name}" for name in sorted([*_REQUIRED_COMMANDS, "eval"])), "+cluster|slots +command +asking"]
)
_ACL_CHECK_SCRIPT = "return not redis.acl_check_cmd or redis.acl_check_cmd(unpack(ARGV))"  # Redis 6 lacks it


class RedisServers:
    """One server, or a cluster's primaries."""

    def __init__(self, url: str) -> None:
        self._client = client = connect_redis(url)
        with translate_redis_errors():
            nodes = [client]
            if isinstance(client, RedisCluster):
                nodes = [client.get_redis_connection(node) for node in client.get_primaries()]  # type: ignore[no-untyped-call]
            self._infos: list[dict[str, Any]] = [node.info() for node in nodes]

    def describe_connection(self) -> Finding:
        is_cluster = isinstance(self._client, RedisCluster)
        cluster_text = f", a cluster of {len(self._infos)} primaries" if is_cluster else ""
        return Finding("ok", "redis", f"Connected to Redis {self._infos[0].get('redis_version')}{cluster_text}.")

    def check_eviction(self) -> Finding:
        remediation = "redis-cli CONFIG SET maxmemory-policy noeviction (on every node, and in its configuration file)"
        evicting_nodes = [info for info in self._infos if info.get("maxmemory_policy", "noeviction") != "noeviction"]
        if not evicting_nodes:
            return Finding("ok", "eviction", "Redis never evicts keys.")
        policy = f"maxmemory-policy is {evicting_nodes[0]['maxmemory_policy']}"
        if any(info.get("maxmemory") for info in evicting_nodes):
            message = f"{policy}, which would let duplicates pass, so gates wait."
            return Finding("problem", "eviction", message, remediation)
        return Finding("warning", "eviction", f"{policy}. Gates will wait as soon as maxmemory is set.", remediation)

    def check_permissions(self) -> Finding:
        with translate_redis_errors():
            try:
                denied_commands = [name for name in _REQUIRED_COMMANDS if not self._can_run_command(name)]
            except NoPermissionError as error:
                raise Unavailable(f"no permission to run a script on streamdq's keys: {error}", "redis") from None
        if denied_commands:
            message = f"The Redis user may not run {', '.join(denied_commands)}."
            return Finding("problem", "permissions", message, f"Give the Redis user: {REQUIRED_ACL}")
        return Finding("ok", "permissions", "Redis grants all permissions that uniqueness needs.")

    def check_sets(self, rules: RuleSet) -> Iterator[Finding]:
        for key, rule in find_redis_sets(rules).items():
            try:
                rule.query_members([""])
            except Unavailable as error:
                acl = f"%R~{key} +exists +smismember +multi +exec"
                remediation = f"Fill the set with SADD, and give the Redis user: {acl}"
                yield Finding("problem", "look-ups", f"The gate would wait for {error}.", remediation)
            else:
                yield Finding("ok", "look-ups", f"The Redis set {key} can be read.")

    def check_memory_capacity(
        self, claim_bytes_by_gate: Mapping[str, float], unsharded_gates: Collection[str]
    ) -> Finding:
        """Compare the estimated claims with the memory limit. `unsharded_gates` need one node each."""
        node_limits = [int(info.get("maxmemory") or info.get("total_system_memory") or 0) for info in self._infos]
        total_bytes = sum(claim_bytes_by_gate.values())
        max_gate_bytes = max((claim_bytes_by_gate.get(gate, 0) for gate in unsharded_gates), default=0)
        message = f"All claims need about {format_bytes(total_bytes)}."
        if not all(node_limits):
            return Finding("skipped", "memory", f"{message} Redis does not report its memory limit.")
        limit_bytes = sum(node_limits)
        used_bytes = sum(info.get("used_memory", 0) for info in self._infos)
        message += f" Redis may use {format_bytes(limit_bytes)}, and now uses {format_bytes(used_bytes)}."
        measurements = {"bytes": total_bytes, "limit_bytes": limit_bytes, "used_bytes": used_bytes}
        if total_bytes <= limit_bytes and max_gate_bytes <= min(node_limits):
            return Finding("ok", "memory", message, measurements=measurements)
        if len(node_limits) > 1 and max_gate_bytes > min(node_limits):
            message += f" A gate with several uniqueness rules needs {format_bytes(max_gate_bytes)} on one node."
        message += " Gates wait while it is full."
        remediation = "Give Redis more memory, or shorten unique_within, or set 'sample' on that check."
        return Finding("warning", "memory", message, remediation, measurements=measurements)

    def _can_run_command(self, name: str) -> bool:
        return bool(self._client.eval(_ACL_CHECK_SCRIPT, 1, _PROBE_KEY, *name.split("|"), *_REQUIRED_COMMANDS[name]))


def find_redis_sets(rules: RuleSet) -> dict[str, InRedisSet]:
    keywords = [keyword for rule in rules.rules for keyword in rule.keywords]
    return {keyword.key: keyword for keyword in keywords if isinstance(keyword, InRedisSet)}


def estimate_claim_memory(topology: Topology, records_per_second: float) -> Finding:
    """Estimate the peak, just before a generation is deleted: one window plus the grace period after it ends."""
    retention_seconds = sum(
        min(rule.sample_rate, topology.settings.sample) * (2 * keyword.window_ms + GRACE_PERIOD_MS) / 1000
        for rule, keyword in topology.rules.unique_rules
    )
    if not records_per_second:
        size = format_bytes(1000 * retention_seconds * BYTES_PER_ID)
        estimate = f"Claims need about {size} of Redis per 1,000 records a second."
        return Finding("skipped", "memory", f"No record has a timestamp in the last hour. {estimate}")
    id_count = round(records_per_second * retention_seconds)
    message = f"At this rate Redis holds up to {id_count:,} ids, in about {format_bytes(id_count * BYTES_PER_ID)}."
    return Finding("ok", "memory", message, measurements={"ids": id_count, "bytes": id_count * BYTES_PER_ID})
