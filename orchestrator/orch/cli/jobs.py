"""The commands that look at or steer a job, whether it is attached, detached or finished."""

import json
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from orch.diagnose import stacks as stack_groups
from orch.model import timeouts
from orch.model.report import FINISHED, Report, is_over
from orch.model.spec import parse_duration, parse_signal
from orch.model.text import InputError, count, duration, fold_numbers, printable
from orch.runtime.client import Client, LocalClient, Unreachable, connect
from orch.store.home import Home

from . import verdict
from .status import NO_COORDINATOR
from .tables import print_lines, print_table

_POLL = 0.1
_SERVER_AWAY = 120.0  # the default lease: after it, the nodes have stopped the job


def _open(wanted: str | None, live_first: bool = False) -> tuple[Client, Report]:
    client = connect()
    job, others = client.find(wanted, live_first)
    if others:
        _tell(f"taking job {job}; also live with that name: {', '.join(others)}")
    return client, client.report(job)


def _tell(text: str) -> None:
    print(printable(f"orch: {text}"), file=sys.stderr)


def ls(as_json: bool, limit: int | None) -> None:
    client = connect()
    jobs = client.summaries(limit or (None if as_json else 30))
    for problem in client.problems:
        _tell(problem)
    if as_json:
        print(json.dumps(jobs, indent=2))
        return
    print_table(
        ["ID", "NAME", "STATE", "EXIT", "RANKS", "HOSTS", "AGE", "TOOK", "CAUSE"],
        (
            [
                job["id"],
                job["name"],
                (job["state"], verdict.COLOURS.get(job["state"], verdict.PLAIN)),
                "" if job["exit_code"] is None else str(job["exit_code"]),
                str(job["world_size"]),
                job["hosts"],
                duration(round(max(time.time() - job["created"], 0))),
                verdict.elapsed(job),
                job["cause"]["kind"] if job["cause"] else "",
            ]
            for job in jobs
        ),
    )


def status(wanted: str | None, as_json: bool) -> None:
    _, report = _open(wanted)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print_lines(
        verdict.lines(report) + [(f"  warning: {w['message']}", verdict.YELLOW) for w in report["warnings"][-5:]]
    )
    print()
    print_table(
        ["HOST", "RANKS", "STATES", "CLEAN-UP", "FOLDER"],
        (
            [
                node["host"],
                fold_numbers(node["ranks"]),
                ", ".join(f"{n} {state}" for state, n in Counter(node["states"]).items())
                * (report["state"] != "unknown"),
                node["cleanup"] or "",
                node["workdir"],
            ]
            for node in report["nodes"]
        ),
    )


def _reports(client: Client, report: Report) -> Iterator[Report]:
    """Until the job is over, or its server has stayed away too long."""
    heard = time.monotonic()
    while True:
        yield report
        if is_over(report) or time.monotonic() - heard > _SERVER_AWAY:
            return
        time.sleep(_POLL + len(report["nodes"]) / 1000)
        try:
            report = client.report(report["id"])
        except Unreachable:
            report = report | {"state": "unknown", "detached": True}
        if report["state"] != "unknown":
            heard = time.monotonic()


def logs(wanted: str | None, follow: bool, rank: int | None, attempt: int | None) -> None:
    client, first = _open(wanted)
    current = max(first["attempts"], 1) if attempt is None else attempt
    if attempt is None and current > 1:
        _tell(f"this is attempt {current}; --attempt N shows an earlier one")
    source = client.logs(first, current, rank)
    for report in _reports(client, first):
        while True:
            for data in iter(source.__next__, None):
                sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            if report["attempts"] <= current or attempt or not follow:
                break
            current += 1
            _tell(f"attempt {current}")
            source = client.logs(report, current, rank)
        if not follow or report["attempts"] > current:
            return


def stacks(wanted: str | None, as_json: bool) -> None:
    client, report = _open(wanted, live_first=True)
    found: dict[str, Any]
    if isinstance(client, LocalClient) and is_over(report):
        found = {"live": False, "groups": client.disk.call(lambda: client.home.job(report["id"]).read("stacks")) or []}
    else:
        found = client.ask(report["id"], "GET", "stacks")
    if as_json:
        print(json.dumps(found, indent=2))
    elif not found["groups"]:
        _tell(f"no rank of job {report['id']} is running: its state is {report['state']}")
    else:
        if not found["live"]:
            _tell("the job has ended; these stacks were saved just before it was stopped")
        print(stack_groups.format_groups(found["groups"]))


def debug(wanted: str | None) -> None:
    client = connect()
    job, _ = client.find(wanted)
    if log := client.debug_log(job):
        sys.stdout.buffer.write(log)
    else:
        _tell(f"job {job} has no debug log; an earlier release ran it, or its folder could not be written")


def cancel(wanted: str | None, force: bool, as_json: bool) -> None:
    client, report = _open(wanted, live_first=True)
    if not is_over(report):
        try:
            client.ask(report["id"], "POST", "cancel", {"force": force})
        except Unreachable:
            if not is_over(client.report(report["id"])):  # it may have ended before it could answer
                raise
    _await(client, report, as_json)


def signal(words: list[str], as_json: bool) -> None:
    try:
        name = parse_signal(words[-1] if len(words) <= 2 else "")
    except ValueError as error:
        raise InputError(f"{error}, as in `orch signal JOB USR1`") from None
    client, report = _open(words[0] if len(words) == 2 else None, live_first=True)
    if is_over(report):
        raise InputError(f"job {report['id']} has no ranks to signal: its state is {report['state']}")
    report = client.ask(report["id"], "POST", "signal", {"signal": name})
    if as_json:
        print(json.dumps(report, indent=2))


def wait(wanted: str | None, as_json: bool) -> int:
    report = _await(*_open(wanted, live_first=True), as_json)
    return report["exit_code"] or 0 if report["state"] in FINISHED else NO_COORDINATOR


def _await(client: Client, report: Report, as_json: bool) -> Report:
    (report,) = deque(_reports(client, report), maxlen=1)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _tell("\n".join(text for text, _ in verdict.lines(report)))
    return report


def prune(older_than: str, keep: int, dry_run: bool) -> None:
    try:
        cutoff = time.time() - parse_duration(older_than)
    except ValueError as error:
        raise InputError(f"--older-than: {error}") from None
    client = LocalClient(Home())
    old = [job["id"] for job in client.summaries(None)[keep:] if (job["ended"] or job["created"]) < cutoff]
    over = [job for job in old if is_over(client.report(job))]
    for job in over:
        print(job) if dry_run else client.disk.call(client.home.job(job).remove, timeouts.NEVER)
    _tell(f"{'would delete' if dry_run else 'deleted'} {count(len(over), 'job')}")
