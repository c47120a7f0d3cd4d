"""Returns the verdict that a gate would give a record, before an application stores the record.

validator         computes verdicts from the gate's rules and claims
json_input        reads plain JSON through the gate's Avro or Protobuf schema
messages          the Kafka format of requests and responses
session           the agent that consumes a request topic and produces responses
publisher         produces events to that topic, for applications with no Kafka client
response_cache    caches the responses to those events
service           handles the requests that arrive over HTTP
batcher           combines concurrent calls into one batch
"""
