"""A local SMTP server that records the messages that it accepts."""

from contextlib import contextmanager
from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from tests.services.server import HOST, find_free_ports


class Mailbox:
    def __init__(self, port):
        self.url = f"mailto://{HOST}:{port}?from=streamdq@example.com&to=oncall@example.com"  # for Apprise
        self.messages = []
        self.is_rejecting = False

    async def handle_DATA(self, server, session, envelope):
        if self.is_rejecting:
            return "451 Try again later"
        self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"


@contextmanager
def run_smtp_server():
    [port] = find_free_ports(1)
    mailbox = Mailbox(port)
    server = Controller(mailbox, HOST, port, server_hostname="localhost", ready_timeout=30)
    server.start()
    try:
        yield mailbox
    finally:
        server.stop()
