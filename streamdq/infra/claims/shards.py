"""Runs the claims script on a gate's shards, and identifies the server that ran it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

from redis import Redis, RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import NoScriptError, ReadOnlyError

from streamdq.core.errors import Unavailable
from streamdq.infra.redis.connection import RedisClient, get_node_client, reconnect_on_error

CLUSTER_SHARD_COUNT = 16
SCRIPT = files(__package__).joinpath("script.lua").read_text()
_FIXED_KEYS = ("state", "used", "progress")
# As one string, a command has no response callback, which would parse every line.
_INFO_COMMANDS = ("INFO server", "INFO replication", "INFO memory")
_INFO_PATTERN = re.compile(rb"\n(run_id|master_replid|role|maxmemory|maxmemory_policy):(\S+)")


class ScriptCall(NamedTuple):
    operation: str
    arguments: Sequence[bytes | str | int] = ()
    generation_keys: Sequence[str] = ()
    epoch: bytes = b""
    min_sequence: int = 0


class ScriptReply(NamedTuple):
    result: Any  # None if the script refused the operation
    sequence: int
    stored_replication_id: bytes  # when the claims were last known to be complete
    replication_id: bytes  # changes at each restart and promotion, either of which may lose writes
    run_id: bytes


class ClaimShards:
    def __init__(self, redis: RedisClient, name: str, spec: str, script: str = SCRIPT) -> None:
        """Claims that were made under another `spec` count as missing."""
        self._redis, self._name, self.spec = redis, name, spec
        self._script, self._script_sha = script, hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        self.is_cluster = isinstance(redis, RedisCluster)

    def run_script(self, calls: Mapping[int, ScriptCall]) -> dict[int, ScriptReply]:
        """Run each shard's call, with one round trip per server."""
        replies: dict[int, ScriptReply] = {}
        with reconnect_on_error(self._redis):
            calls_by_node: dict[Redis, dict[int, ScriptCall]] = defaultdict(dict)
            for shard, call in calls.items():
                calls_by_node[get_node_client(self._redis, self._get_key_prefix(shard))][shard] = call
            for node, node_calls in calls_by_node.items():
                try:
                    replies |= self._run_on_node(node, node_calls)
                except NoScriptError:
                    node.script_load(self._script)
                    replies |= self._run_on_node(node, node_calls)
        return replies

    def _run_on_node(self, node: Redis, calls: Mapping[int, ScriptCall]) -> dict[int, ScriptReply]:
        """`INFO` follows the scripts on their connection, so it reveals any failover that preceded them."""
        pipeline = node.pipeline(transaction=False)
        for shard, call in calls.items():
            pipeline.evalsha(*self._build_arguments(shard, call))
        for command in _INFO_COMMANDS:
            pipeline.execute_command(command)  # type: ignore[no-untyped-call]
        responses = pipeline.execute(raise_on_error=False)
        for response in responses:
            if isinstance(response, Exception):
                raise response  # redis-py would add the command's arguments to the message
        info = dict(_INFO_PATTERN.findall(b"".join(responses[len(calls) :])))
        if info.get(b"role", b"master") != b"master":
            raise ReadOnlyError("the server is a replica")
        if info.get(b"maxmemory_policy", b"noeviction") != b"noeviction" and info.get(b"maxmemory") != b"0":
            for shard in calls:
                node.evalsha(*self._build_arguments(shard, ScriptCall("forget")))
            raise Unavailable("evicted claims would let duplicates pass; set maxmemory-policy noeviction", "redis")
        run_id = info.get(b"run_id", b"unknown")
        return {
            shard: ScriptReply(
                next(iter(result), None), sequence, stored_id, info.get(b"master_replid", run_id), run_id
            )
            for shard, (stored_id, sequence, *result) in zip(calls, responses, strict=False)
        }

    def _build_arguments(self, shard: int, call: ScriptCall) -> list[Any]:
        prefix = self._get_key_prefix(shard)
        keys = [prefix + name for name in (*_FIXED_KEYS, *call.generation_keys)]
        return [
            self._script_sha,
            len(keys),
            *keys,
            call.operation,
            self.spec,
            call.epoch,
            call.min_sequence,
            *call.arguments,
        ]

    def _get_key_prefix(self, shard: int) -> str:
        return f"streamdq:v1:{{{self._hash_tags[shard] if shard else self._name}}}:"

    @cached_property
    def _hash_tags(self) -> list[str]:
        """Tags whose slots are evenly spaced from that of shard 0, so that every node gets its share of the shards."""
        first_slot, spacing = key_slot(self._name.encode()), REDIS_CLUSTER_HASH_SLOTS // CLUSTER_SHARD_COUNT
        tags = {0: self._name}
        for suffix in count():
            tag = f"{self._name}#{suffix}"
            shard, distance = divmod((key_slot(tag.encode()) - first_slot) % REDIS_CLUSTER_HASH_SLOTS, spacing)
            if distance < spacing // 8:
                tags.setdefault(shard, tag)
            if len(tags) == CLUSTER_SHARD_COUNT:
                break
        return [tags[shard] for shard in range(CLUSTER_SHARD_COUNT)]
