"""Timing a server's answers."""

import json
import socket
import time

from tests.lab.server import CONTROL, in_network


def ask(connection, method, route):
    """A bare client, whose own cost would otherwise hide the server's."""
    connection.sendall(
        f"{method} /api/v1{route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {CONTROL}\r\n\r\n".encode()
    )
    reply = connection.recv(1 << 20)
    head, _, body = reply.partition(b"\r\n\r\n")
    while b"content-length" in head and len(body) < int(head.partition(b"content-length: ")[2].split()[0]):
        body += connection.recv(1 << 20)
    return body


def connect(site):
    return in_network(site, lambda: socket.create_connection(("127.0.0.1", 8470)))


def time_stop(server):
    job = server.submit()
    server.wait(job, ["running"])
    time.sleep(0.5)
    connection = connect(server.site)
    began = time.perf_counter()
    ask(connection, "POST", f"/jobs/{job}/cancel")
    while json.loads(ask(connection, "GET", f"/jobs/{job}"))["state"] != "cancelled":
        time.sleep(0.002)
    return time.perf_counter() - began
