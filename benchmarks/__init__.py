"""Throughput and latency on real Kafka and Redis, measured from outside each implementation's process."""
