"""A certificate authority that lasts for one test run, and a certificate from it for loopback."""

from pathlib import Path
from typing import NamedTuple

import trustme
from cryptography.hazmat.primitives import serialization as keys

from tests.services.server import HOST


class Certificates(NamedTuple):
    ca_path: Path
    server_pem_path: Path  # the key, then the certificate


def write_certificates(directory):
    authority = trustme.CA()
    certificates = Certificates(Path(directory, "authority.pem"), Path(directory, "server.pem"))
    server_certificate = authority.issue_cert(HOST)
    key = keys.load_pem_private_key(server_certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.PKCS8, keys.NoEncryption())  # Java requires PKCS #8
    certificates.ca_path.write_bytes(authority.cert_pem.bytes())
    certificates.server_pem_path.write_bytes(pkcs8 + server_certificate.cert_chain_pems[0].bytes())
    return certificates
