"""Kafka with SASL over TLS and an authorizer that denies whatever no ACL grants. Always a local process.

A second, plaintext listener gives the test superuser access.
"""

import base64
import json
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

from confluent_kafka import admin

from tests.services.kafka import BROKER_SETTINGS, Kafka, create_kafka_process
from tests.services.server import HOST, find_free_ports
from tests.services.tls import write_certificates

PASSWORD = "correct-horse-battery"  # for all users
PLAIN_USER = "plain"  # PLAIN's users are fixed when the broker starts
_SECURITY_PACKAGE = "org.apache.kafka.common.security"


class SecuredKafka:
    def __init__(self, address, plaintext_address, ca_path, token_url):
        self.address, self.plaintext_address = address, plaintext_address
        self._ca_path, self._token_url = ca_path, token_url
        self.admin = admin.AdminClient({"bootstrap.servers": plaintext_address})

    def create_client_properties(self, mechanism, user):
        """The text of a properties file, which takes the password from ${KAFKA_PASSWORD}."""
        settings = {"security.protocol": "SASL_SSL", "ssl.ca.location": self._ca_path, "sasl.mechanism": mechanism}
        if mechanism == "OAUTHBEARER":
            oidc = {"method": "oidc", "token.endpoint.url": self._token_url}
            oidc |= {"client.id": user, "client.secret": "${KAFKA_PASSWORD}"}
            settings |= {f"sasl.oauthbearer.{name}": value for name, value in oidc.items()}
        else:
            settings |= {"sasl.username": user, "sasl.password": "${KAFKA_PASSWORD}"}
        if mechanism.startswith("SCRAM"):
            credential_info = admin.ScramCredentialInfo(admin.ScramMechanism[mechanism.replace("-", "_")], 4096)
            credential = admin.UserScramCredentialUpsertion(user, credential_info, PASSWORD.encode())
            self.admin.alter_user_scram_credentials([credential])[user].result()
        return "".join(f"{name}={value}\n" for name, value in settings.items())

    def grant_acls(self, user, acls):
        """Each ACL is a resource type, a name (a prefix if it ends in `*`) and an operation."""
        bindings = [admin.AclBinding(*_build_binding_arguments(user, *acl)) for acl in acls]
        for future in self.admin.create_acls(bindings).values():
            future.result()
        # ACLs propagate from the controller to the broker asynchronously.
        while not self.admin.describe_acls(admin.AclBindingFilter(*_build_binding_arguments(user, *acls[-1]))).result():
            time.sleep(0.02)


def _build_binding_arguments(user, resource_type, name, operation):
    resource_type = {"TransactionalId": "transactional_id"}.get(resource_type, resource_type)
    operation = {"DescribeConfigs": "describe_configs"}.get(operation, operation)
    pattern_type = "prefixed" if name.endswith("*") else "literal"
    return resource_type, name.removesuffix("*"), pattern_type, f"User:{user}", "*", operation, "allow"


@contextmanager
def run_secured_kafka():
    sasl_address, plaintext_address, controller_address = (f"{HOST}:{port}" for port in find_free_ports(3))
    with tempfile.TemporaryDirectory(prefix="streamdq-tls-") as directory, _run_token_server() as token_url:
        certificates = write_certificates(directory)
        scram_jaas_config = f"{_SECURITY_PACKAGE}.scram.ScramLoginModule required;"
        oauth_module = f"{_SECURITY_PACKAGE}.oauthbearer.OAuthBearerLoginModule"
        jaas_configs = {
            "plain": f'{_SECURITY_PACKAGE}.plain.PlainLoginModule required user_{PLAIN_USER}="{PASSWORD}";',
            "scram-sha-256": scram_jaas_config,
            "scram-sha-512": scram_jaas_config,
            # Kafka's default validator, which checks a token's claims and accepts it unsigned.
            "oauthbearer": f'{oauth_module} required unsecuredLoginStringClaim_sub="-";',
        }
        settings = {
            **BROKER_SETTINGS,
            "listeners": f"SECURED://{sasl_address},INTERNAL://{plaintext_address},CONTROLLER://{controller_address}",
            "advertised.listeners": f"SECURED://{sasl_address},INTERNAL://{plaintext_address}",
            "listener.security.protocol.map": "SECURED:SASL_SSL,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "controller.quorum.voters": f"1@{controller_address}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": certificates.server_pem_path,
            "sasl.enabled.mechanisms": ",".join(jaas_configs).upper(),
            **{f"listener.name.secured.{name}.sasl.jaas.config": config for name, config in jaas_configs.items()},
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
        }
        with create_kafka_process(settings) as process:
            Kafka(process, plaintext_address).start()
            yield SecuredKafka(sasl_address, plaintext_address, certificates.ca_path, token_url)


@contextmanager
def _run_token_server():
    with ThreadingHTTPServer((HOST, 0), _TokenHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}/token"
        finally:
            server.shutdown()


class _TokenHandler(BaseHTTPRequestHandler):
    """OAuth's client credentials grant."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        user, _, password = base64.b64decode(self.headers["Authorization"].split()[1]).decode().partition(":")
        parts = [{"alg": "none"}, {"sub": user, "iat": int(time.time()) - 1, "exp": int(time.time()) + 3600}]
        token = "".join(
            base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts
        )
        if password == PASSWORD:
            status, response_body = 200, {"access_token": token}
        else:
            status, response_body = 401, {"error": "invalid_client"}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response_body).encode())

    @override
    def log_message(self, *_):
        pass
