"""The commands that launch a job, and their three ways to go on: a dry run, detached or attached.

They import late, so that ssh can be at work meanwhile.
"""

import json
import os
import shlex
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from stat import S_ISDIR
from typing import TYPE_CHECKING

from orch.inputs import hostlist
from orch.inputs.files import read_text
from orch.inputs.hostfile import Hostfile
from orch.model.text import InputError, count, fold_hosts, fold_numbers, name_ranks, printable, size
from orch.transport.headstart import HeadStart

from .manner import Manner

if TYPE_CHECKING:
    from orch.inputs.order import Order
    from orch.model.launch import Launch

_MOST_LISTED = 40
_LOGIN_KEYS = ("ssh", "node_timeout", "spares")
_SMALL_JOB = 64 << 10
_NO_PLUGINS = "PYDANTIC_DISABLE_PLUGINS"


@dataclass(frozen=True)
class SubmitFlags:
    files: Sequence[str]
    args: Sequence[str] = ()
    include: str = ""
    exclude: str = ""
    overrides: Sequence[str] = ()
    slurm: bool = False
    nodes: int = 0
    slots: int = 0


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


def submit(flags: SubmitFlags, manner: Manner) -> int:
    nodes = flags.nodes or int(bool(flags.slots))
    needed = 1 if flags.slurm or nodes else 2
    words = [*flags.files, *flags.args]  # `--` may also stand before a file whose name starts with -
    if len(flags.files) > needed or len(words) < needed:
        raise InputError(
            "give a hostfile and a job file, as in `orch submit hostfile job.yaml`; --slurm, --nodes and --slots take "
            "only the job, and the script's arguments go after --"
        )
    manner.check(flags.slurm, bool(nodes))
    listed = hostlist.read(words[0]) if needed == 2 else Hostfile(())
    with closing(HeadStart()) as head_start:
        if not manner.detach and not manner.dry_run:
            head_start.query(listed.hosts)
            if _has_plain_logins(words[needed - 1], flags):
                head_start.log_in_early(listed.hosts)
        with _without_pydantic_plugins():
            from orch.inputs import order

            place = order.Place(listed, flags.include, flags.exclude, nodes, flags.slots, flags.slurm)
            asked = order.for_job(place, words[needed - 1], flags.overrides, words[needed:])
        return _launch(asked, manner, head_start)


def _has_plain_logins(job_file: str, flags: SubmitFlags) -> bool:
    """Whether every listed host is wanted, with the user's own ssh settings. A no only costs a little time."""
    if flags.include or flags.exclude or not os.path.isfile(job_file):  # a pipe can be read only once
        return False
    try:
        text = " ".join([read_text(job_file, "job file", _SMALL_JOB), *flags.overrides])
    except InputError:
        return False
    return not any(key in text for key in _LOGIN_KEYS)


def torchrun(name: str, argv: Sequence[str]) -> int:
    with _without_pydantic_plugins():
        from orch.inputs import torchrun

        flags = torchrun.parse(argv, name)
        manner = Manner(flags.detach, flags.dry_run, flags.json, flags.report, flags.listen, flags.quiet, flags.ranks)
        manner.check(flags.slurm, flags.pool)
        asked = torchrun.translate(flags)
    order = asked.order
    if asked.uncounted:
        from orch.upkeep import devices

        from .foreground import raise_file_limit

        raise_file_limit()
        order = devices.count(asked, connect=not manner.dry_run)
    with closing(HeadStart()) as head_start:
        return _launch(order, manner, head_start)


def rerun(wanted: str | None, overrides: Sequence[str], args: Sequence[str], manner: Manner) -> int:
    from orch.inputs.rerun import for_recipe
    from orch.runtime.client import connect

    client = connect()
    job, _ = client.find(wanted)
    order = for_recipe(job, client.recipe(job), overrides, args)
    assert order.origin
    manner = replace(manner, detach=manner.detach or bool(order.origin.nodes))  # only a server has the pool
    manner.check(order.origin.slurm, bool(order.origin.nodes))
    with closing(HeadStart()) as head_start:
        return _launch(order, manner, head_start)


def _launch(order: "Order", manner: Manner, head_start: HeadStart) -> int:
    launch, notes = order.resolve(attached=manner.dry_run or not manner.detach)
    if manner.dry_run:
        show_plan(launch, notes, manner.as_json, manner.report)
    elif manner.detach:
        from orch.runtime.client import connect

        _tell(notes)
        print(connect().submit(order))
    else:
        head_start.log_in(launch)
        from .foreground import run

        return run(launch, notes, manner, head_start)
    return 0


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
    if launch.spec.sync:
        from orch.store.snapshot import scan

        found = ((name, status) for name, status in scan(launch.spec, store.home.path) if not S_ISDIR(status.st_mode))
        plan["sync_files"] = {printable(name): status.st_size for name, status in found}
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
        if container := launch.spec.container_of(node["host"]):
            block.insert(0, f"  inside  {container.engine} {container.name or container.image}")
        block += [f"  from {source}: {' '.join(names)}" for source, names in by_source.items()]
        alike.setdefault("\n".join(block), []).append(node["host"])
    lines += [f"on {fold_hosts(names)}:\n{block}" for block, names in alike.items()]
    print(printable("\n".join([*lines, *_sync_lines(launch.spec.workdir, plan.get("sync_files"))])))


def _sync_lines(source: str, files: dict[str, int] | None) -> list[str]:
    if files is None:
        return []
    shown = Counter[str]()
    for name, amount in files.items():
        top, slash, _ = name.partition("/")
        shown[name if len(files) <= _MOST_LISTED else top + slash] += amount
    lines = [f"sends {count(len(files), 'file')} ({size(shown.total())}) from {source} to that folder:"]
    lines += [f"  {size(amount):>8}  {name}" for name, amount in sorted(shown.most_common(_MOST_LISTED))]
    return lines + ["  --json lists every file"] * (len(files) > _MOST_LISTED)


def _tell(notes: list[str]) -> None:
    for note in notes:
        print(f"orch: {printable(note)}", file=sys.stderr)
