"""Connects to a single Redis server, a Redis Cluster, or the primary that Sentinel names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import Redis, RedisCluster, RedisError, Sentinel
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from streamdq.core.errors import StreamdqError, Unavailable

type RedisClient = Redis | RedisCluster
_TIMEOUTS: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 5}
_NOISE_PATTERN = re.compile(r" script: .*|<redis\.client\..*?> - ")  # a script's hash; the repr of a Sentinel's client
_SENTINEL_SUFFIX, _SENTINEL_PORT = "+sentinel", 26379


def connect_redis(url: str) -> RedisClient:
    """Raise `Unavailable` if Redis is unreachable. The returned client reconnects automatically."""
    validate_redis_url(url)
    client = _create_client(url)
    with translate_redis_errors():
        if not client.info("cluster").get("cluster_enabled"):
            return client
        client.close()
        # Keep the URL's host as a startup node, because a DNS name outlasts the addresses of the nodes.
        options = _TIMEOUTS | {"dynamic_startup_nodes": False, "require_full_coverage": False}
        return RedisCluster.from_url(url, retry=Retry(NoBackoff(), 1), **options)


def validate_redis_url(url: str) -> None:
    """Validate `url` without connecting. No error message contains it, because it may contain a password."""
    try:
        url_parts = urlsplit(url)
        if url_parts.scheme != "unix" and "@" in url_parts.path + url_parts.query + url_parts.fragment:
            raise ValueError  # part of a password would be parsed as the address, and shown in errors
        _create_client(url).connection_pool.make_connection()
    except ValueError, RedisError:
        raise StreamdqError(
            "the Redis address must be a URL, such as redis://localhost:6379 or redis+sentinel://HOST:26379/SERVICE, "
            "with any password percent-encoded"
        ) from None
    except TypeError:
        raise StreamdqError("the Redis URL has an unknown option; those that start with ssl_ need rediss://") from None


def get_node_client(client: RedisClient, key: str) -> Redis:
    """Return the client of the primary that has `key`."""
    if isinstance(client, RedisCluster):
        node_client: Redis = client.get_redis_connection(client.get_node_from_key(key))  # type: ignore[no-untyped-call]
        return node_client
    return client


@contextmanager
def reconnect_on_error(client: RedisClient) -> Iterator[None]:
    """After an error, resolve the primaries again: redis-py would keep its connections to one that was demoted."""
    with translate_redis_errors():
        try:
            yield
        except RedisError, RedisClusterException:
            if isinstance(client, RedisCluster):
                with suppress(RedisError, RedisClusterException):
                    client.nodes_manager.initialize()
            else:
                client.connection_pool.disconnect(inuse_connections=False)
            raise


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    try:
        yield
    except (RedisError, RedisClusterException) as error:
        raise Unavailable(_NOISE_PATTERN.sub("", str(error)), "redis") from error


def _create_client(url: str) -> Redis:
    # One immediate retry replaces a stale connection. The caller retries further, and reports the outage.
    retry, url_parts = Retry(NoBackoff(), 1), urlsplit(url)
    if not url_parts.scheme.endswith(_SENTINEL_SUFFIX):
        return Redis.from_url(url, retry=retry, **_TIMEOUTS)
    scheme = url_parts.scheme.removesuffix(_SENTINEL_SUFFIX)
    credentials, _, addresses = url_parts.netloc.rpartition("@")
    service, _, database = url_parts.path.removeprefix("/").partition("/")
    sentinels = [urlsplit(f"//{address}") for address in addresses.split(",")]
    if not service or not all(sentinel.hostname for sentinel in sentinels):
        raise ValueError
    options = _TIMEOUTS | parse_url(f"{scheme}://{credentials}@/{database}?{url_parts.query}")  # type: ignore[no-untyped-call]
    options["ssl"] = bool(options.pop("connection_class", None))
    sentinel_options = {name: value for name, value in options.items() if name.startswith(("ssl", "socket_"))}
    sentinel_options |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel_addresses = [(sentinel.hostname or "", sentinel.port or _SENTINEL_PORT) for sentinel in sentinels]
    client: Redis = Sentinel(sentinel_addresses, sentinel_kwargs=sentinel_options).master_for(
        unquote(service), retry=retry, **options
    )
    return client
