"""A busy server beside an idle, empty one: python -m benchmarks.server

The busy one has 10,000 stored jobs and 50 open log streams on a job that prints 40 lines a second.
"""

import json
import time
from statistics import median

from tests.lab.server import Server
from tests.lab.site import Site

from .client import ask, connect, time_stop


def store_jobs(site, model, number):
    state = json.loads((site.folder(model) / "state.json").read_text())
    for index in range(number):
        state["report"] |= {"id": f"{index:012x}", "created": index}
        site.folder(state["report"]["id"]).mkdir()
        (site.folder(state["report"]["id"]) / "state.json").write_text(json.dumps(state))


def time_list(site):
    connection, times = connect(site), []
    for _ in range(200):
        began = time.perf_counter()
        ask(connection, "GET", "/jobs")
        times.append(time.perf_counter() - began)
        time.sleep(0.005)
    return times


with Site(2) as quiet, Site(2) as busy:
    servers = {"idle": Server(quiet), "busy": Server(busy)}
    for site in (quiet, busy):
        site.job("time.sleep(600)")
    busy.job("while True: print('a line of output'); time.sleep(0.1)", file="chatty.yaml")
    busy.job("pass", file="short.yaml")
    store_jobs(busy, servers["busy"].wait(servers["busy"].submit("short.yaml"))["id"], 10_000)
    chatty = servers["busy"].submit("chatty.yaml")
    assert servers["busy"].get("/jobs").json()["total"] == 10_002
    streams = [connect(busy) for _ in range(50)]
    for stream in streams:
        ask(stream, "GET", f"/jobs/{chatty}/logs?follow=true")
    time.sleep(2)
    lists, stops = ({name: [] for name in servers} for _ in range(2))
    for _ in range(3):
        for name, server in servers.items():
            lists[name] += time_list(server.site)
    for _ in range(9):
        for name, server in servers.items():
            stops[name].append(time_stop(server))
    assert all(b"a line of output" in stream.recv(1 << 20) for stream in streams)
for title, times in (("job list", lists), ("stop", stops)):
    idle, loaded = (median(times[name]) * 1000 for name in servers)
    print(f"{title:9} idle {idle:.2f} ms  busy {loaded:.2f} ms  ratio {loaded / idle:.2f}")
