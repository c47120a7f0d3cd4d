"""The worker state that endpoints can access."""

from collections.abc import Sequence
from concurrent.futures import Executor

from streamdq.core.errors import format_suggestion
from streamdq.core.units import to_datetime
from streamdq.gate.gate import Gate
from streamdq.gate.validation.service import ValidationService
from streamdq.infra.topics.deployment import Deployment
from streamdq.infra.topics.status import Status
from streamdq.worker.gates import RunningGate
from streamdq.worker.supervisor import Supervisor
from streamdq.worker.web.admission import AdmissionController
from streamdq.worker.web.errors import HttpError


class AppContext:
    def __init__(
        self, deployment: Deployment, running_gates: Sequence[RunningGate], supervisor: Supervisor, executor: Executor
    ) -> None:
        self.deployment, self.supervisor = deployment, supervisor
        self.running_gates = {running_gate.gate.name: running_gate for running_gate in running_gates}
        self.validation_service = ValidationService(deployment, self.get_gate, executor)
        self.admission_controller = AdmissionController(executor)

    @property
    def gates(self) -> list[Gate]:
        """The gates of this worker. A reload replaces a `Gate`, so do not keep one beyond a request."""
        return [running_gate.gate for running_gate in self.running_gates.values()]

    def get_gate(self, name: str) -> Gate:
        if name not in self.running_gates:
            suggestion = format_suggestion(name[:100], self.running_gates)
            raise HttpError(404, f"this worker runs no gate '{name[:100]}'{suggestion}")
        return self.running_gates[name].gate

    def get_gate_status(self, name: str) -> Status:
        """Return the status of any gate on the cluster. Raise a 404 `HttpError` for an unknown `name`."""
        if name not in (statuses := self.get_statuses()):
            suggestion = format_suggestion(name[:100], statuses)
            raise HttpError(404, f"no gate named '{name[:100]}' has run on this cluster{suggestion}")
        return statuses[name]

    def get_statuses(self) -> dict[str, Status]:
        """This worker's gates are included even before their first status report, and while Kafka is down."""
        default_statuses = {
            gate.name: Status(
                gate=gate.name,
                reported_at=to_datetime(0),
                rules=[rule.name for rule in gate.engine.rules.rules],
                monitors=[monitor.name for monitor in gate.engine.rules.monitors],
                scores={},
                scheduled=dict.fromkeys(gate.settings.scheduled),
                source=gate.settings.source,
                clean=gate.settings.clean,
                quarantine=gate.settings.quarantine,
            )
            for gate in self.gates
        }
        return default_statuses | self.deployment.cluster_state.get_statuses()
