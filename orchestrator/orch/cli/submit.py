"""`orch submit`: reading its files, and its three ways to go on."""

import json
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orch.inputs import hostfile
from orch.inputs.files import read_text
from orch.inputs.hostfile import Hostfile
from orch.model.text import UNDECODED, InputError, count, fold_hosts, fold_numbers, name_ranks, printable
from orch.transport.headstart import HeadStart

if TYPE_CHECKING:
    from orch.model.launch import Launch

_NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"


@dataclass(frozen=True)
class Order:
    files: list[str]
    include: str = ""
    exclude: str = ""
    overrides: Sequence[str] = ()
    slurm: bool = False
    nodes: int | None = None


def check_flags(order: Order, detach: bool, dry_run: bool, as_json: bool, report_path: str | None) -> None:
    if len(order.files) != (1 if order.slurm or order.nodes else 2):
        raise InputError(
            "give a hostfile and a job file, as in `orch submit hostfile job.yaml`; --slurm takes only the job"
        )
    if detach and order.slurm:
        raise InputError(
            "--detach cannot be combined with --slurm, whose allocation ends with this command; use sbatch"
        )
    if detach and report_path:
        raise InputError("--detach returns before there is a report; get it with `orch wait --json`")
    if order.nodes and (not detach or dry_run):
        raise InputError("--nodes draws on a server's pool, so it needs --detach and cannot have --dry-run")
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run; for the report of a run, use --report FILE")


@contextmanager
def _without_pydantic_plugins() -> Iterator[None]:
    """Looking for them reads the metadata of every installed package. The ranks must not inherit the setting."""
    unset = _NO_PLUGINS not in os.environ
    os.environ.setdefault(_NO_PLUGINS, "__all__")
    try:
        yield
    finally:
        if unset:
            del os.environ[_NO_PLUGINS]


def _resolve(order: Order, attached: bool = True, ahead: HeadStart | None = None) -> tuple["Launch", list[str]]:
    style: dict[str, object] = {}
    if order.slurm:
        from orch.inputs import slurm

        allocation = slurm.allocation(os.environ)
        listed, style = Hostfile(allocation.hosts), {"route": "srun", "scheduler": "Slurm", "gpus": allocation.gpus}
    else:
        listed = hostfile.read(order.files[0])
        if ahead:
            ahead.query(listed.hosts)
    from orch.inputs import submission

    with _without_pydantic_plugins():
        spec = submission.read_job(order.files[-1], order.overrides, () if order.slurm else listed.hosts)
    chosen = hostfile.select(listed.hosts, order.include, order.exclude)
    return submission.resolve(spec, chosen, os.environ, attached=attached, **style), list(listed.notes)


def attach(order: Order, report_path: str | None = None, listen: str | None = None, quiet: bool = False) -> int:
    with closing(HeadStart()) as head_start:
        launch, notes = _resolve(order, ahead=head_start)
        head_start.log_in(launch)
        from .foreground import run

        return run(launch, notes, report_path, listen, quiet, head_start)


def detach(order: Order) -> None:
    from orch.runtime import client

    body: dict[str, object] = {"include": order.include, "exclude": order.exclude}
    from orch.inputs import submission

    if order.nodes:
        spec, body["nodes"] = submission.read_job(order.files[0], order.overrides), order.nodes
    else:
        launch, notes = _resolve(order, attached=False)
        _tell(notes)
        spec, body["hostfile"] = launch.spec, read_text(order.files[0], "hostfile", hostfile.MAX_BYTES)
        body["hostfile"] = str(body["hostfile"]).replace("\udca0", " ").encode(errors="replace").decode()
    body["job"] = spec.model_dump(exclude_unset=True)
    # JSON cannot carry a variable that is not UTF-8.
    body["environ"] = {name: value for name, value in os.environ.items() if not UNDECODED.search(name + value)}
    print(client.connect().server("POST", "/jobs", body)["id"])


def dry_run(order: Order, as_json: bool, report_path: str | None) -> None:
    show_plan(*_resolve(order), as_json, report_path)


def show_plan(launch: "Launch", notes: list[str], as_json: bool, report_path: str | None) -> None:
    from orch.machines import report, restart
    from orch.machines.job import Job
    from orch.store.home import Home
    from orch.store.store import Store

    from .reportfile import ReportFile

    destination = ReportFile(report_path)
    store = Store(Home())
    launch, held = restart.avoid_bad_nodes(launch, store.disk.call(store.home.marks))
    _tell(notes + held)
    plan = report.planned(Job(launch), report.Record(time.time(), coordinator=socket.gethostname()))
    destination.write(plan)
    if as_json:
        print(json.dumps(plan, indent=2))
        return
    lines = [f"{plan['name']}: {count(plan['world_size'], 'rank')} on {count(len(plan['nodes']), 'host')}"]
    lines += [
        f"  {node['host']}: {name_ranks(node['ranks'])}, slots {fold_numbers(node['slots'])}" for node in plan["nodes"]
    ]
    lines += [f"  spares: {fold_hosts(plan['spares'])}"] if plan["spares"] else []
    alike: dict[str, list[str]] = {}
    for node in plan["nodes"]:
        by_source: dict[str, list[str]] = {}
        for name, source in node["env"].items():
            by_source.setdefault(source, []).append(name)
        block = [f"  folder  {node['workdir']}", f"  argv    {shlex.join(node['argv'])}"]
        block += [f"  from {source}: {' '.join(names)}" for source, names in by_source.items()]
        alike.setdefault("\n".join(block), []).append(node["host"])
    lines += [f"on {fold_hosts(names)}:\n{block}" for block, names in alike.items()]
    print(printable("\n".join(lines)))


def _tell(notes: list[str]) -> None:
    for note in notes:
        print(f"orch: {printable(note)}", file=sys.stderr)
