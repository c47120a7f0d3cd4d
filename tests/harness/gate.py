"""One gate's files and topics."""

import json

from tests.harness.polling import wait_until


class Gate:
    def __init__(self, broker, directory, rules, **settings):
        """`rules` is YAML. `settings` override the topology file's defaults; None omits a setting."""
        self._broker = broker
        self.name = name = broker.generate_unique_name()
        settings = {"source": f"{name}.in", "clean": f"{name}.clean", "quarantine": f"{name}.quarantine", **settings}
        self.source, self.clean, self.quarantine = settings["source"], settings["clean"], settings["quarantine"]
        self.group = f"streamdq.{name}" if self.clean else f"streamdq.{name}:observe"
        self.topology_path, self.rules_path = directory / f"{name}.yaml", directory / f"{name}.rules.yaml"
        self.rules_path.write_text(rules)
        topology = {"gate": name, "rules": self.rules_path.name, **settings}
        self.topology_path.write_text(json.dumps({key: value for key, value in topology.items() if value is not None}))

    def send(self, records):
        return self._broker.produce_records(self.source, records)

    def process_records(self, records):
        """Send the records, and return them once a worker has committed them."""
        sent_records = self.send(records)
        self.wait_until_drained()
        return sent_records

    def get_lag(self):
        end_offsets = self._broker.get_end_offsets(self.source)
        committed_offsets = self._broker.get_committed_offsets(self.group)
        return sum(end_offset - committed_offsets.get(partition, 0) for partition, end_offset in end_offsets.items())

    def wait_until_drained(self):
        wait_until(lambda: self.get_lag() == 0, f"{self.name} has committed all of its source")

    def wait_for_outputs(self, record_count):
        """Return the clean and the quarantined records once they are `record_count` in all. Some may be deferred."""

        def read_if_complete():
            outputs = self.read_clean(), self.read_quarantine()
            return sum(map(len, outputs)) >= record_count and outputs

        self.wait_until_drained()
        return wait_until(read_if_complete, f"{self.name} has routed {record_count} records")

    def read_clean(self):
        return self._broker.read(self.clean)

    def read_quarantine(self):
        return self._broker.read(self.quarantine)
