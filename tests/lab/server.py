"""An `orch server` on a test cluster's head."""

import ctypes
import json
import os
import signal
import threading

import httpx

from .cluster import wait_for

CONTROL, READ = "control-token", "read-token"
FINISHED = ("succeeded", "failed", "cancelled")
_CLONE_NEWNET = 0x40000000


def in_network(site, work):
    """Run `work` on a thread that has joined the head's network. Sockets that it opens stay there."""
    results = []

    def run():
        with open(site.path("head", "/proc/1/ns/net")) as space:
            assert ctypes.CDLL(None).setns(space.fileno(), _CLONE_NEWNET) == 0
        try:
            results.append(work())
        except Exception as error:
            results.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if isinstance(results[0], Exception):
        raise results[0]
    return results[0]


class Server:
    def __init__(self, site, *flags, dialled=False, env=None, agents_env=None):
        self.env = {"ORCH_TOKEN": CONTROL, "ORCH_READ_TOKEN": READ, **(env or {})}
        self.site = site
        self.flags = [*flags, *(["--listen", "0.0.0.0:8470", "--insecure"] if dialled else [])]
        self.client = httpx.Client(base_url="http://127.0.0.1:8470", trust_env=False, timeout=60, verify=False)
        self.start()
        if dialled:
            os.remove(site.home / ".ssh/authorized_keys")  # so that ssh cannot stand in
            token = site.orch("token", "--agent").out.strip()
            dial = ["orch", "agent", "--server", "http://head:8470"]
            own = {"ORCH_TOKEN": token, **(agents_env or {})}
            for agent in [site.start(*dial, host=node, env=own) for node in site.nodes]:
                agent.said("connected as")

    def start(self):
        self.command = self.site.start("orch", "server", *self.flags, env=self.env).said("dashboard at")

    def kill(self):
        self.command.signal(signal.SIGKILL)
        self.command.finish()

    def request(self, method, path, token=CONTROL, headers=(), **options):
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **dict(headers)}
        return in_network(self.site, lambda: self.client.request(method, path, headers=headers, **options))

    def get(self, route, **params):
        return self.request("GET", f"/api/v1{route}", params=params).raise_for_status()

    def post(self, route, body=None):
        return self.request("POST", f"/api/v1{route}", json=body)

    def submit(self, file="job.yaml", **body):
        body = body or {"hostfile": (self.site.home / "hostfile").read_text()}
        response = self.post("/jobs", {"job": json.loads((self.site.home / file).read_text()), **body})
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def report(self, job):
        return self.get(f"/jobs/{job}").json()

    def wait(self, job, states=FINISHED):
        assert wait_for(lambda: self.report(job)["state"] in states, 120, 0.05), (self.report(job), self.command.err)
        return self.report(job)

    def assert_empty(self, ignore=()):
        self.site.assert_empty(ignore=["orch server", "orch agent", *ignore], seconds=30)
        assert "Traceback" not in self.command.err, self.command.err
