"""The internal Kafka topics, named `streamdq.*`, and their versioned record formats."""
