"""Clients and process-level services: Kafka, Redis, internal topics, the registry, threads and metrics."""
