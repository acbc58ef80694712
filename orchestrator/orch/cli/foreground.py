"""An attached job: the coordinator inside the command, with its signals, terminal and web server."""

import asyncio
import os
import resource
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING

from orch.concurrency.spool import in_thread
from orch.machines import restart
from orch.machines.events import Cancel, Force
from orch.model.launch import Launch
from orch.model.report import LogEvent, Report
from orch.model.text import InputError, count
from orch.runtime import sockets
from orch.runtime.runner import Runner
from orch.runtime.service import Jobs, describe, with_snapshot
from orch.runtime.terminal import Terminal
from orch.store.home import Home
from orch.transport.dialer import Dialer

from . import verdict
from .reportfile import ReportFile
from .status import BROKEN_PIPE

if TYPE_CHECKING:
    from orch.web.app import Server

_ROUTINE = ("starting", "running", "signal", "unmonitored")
_SUMMED_UP = ("clean", "succeeded", "failed", "cancelled")
_NOTIFY_LIMIT = 4.0
_LAST_OUTPUT = 3.0  # what a slow reader gets after a failure; after a success it may take its time
_PAUSE = 10.0  # but one that has read nothing for this long is given up


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def run(launch: Launch, notes: list[str], report_path: str | None, listen: str | None, quiet: bool) -> int:
    destination, home = ReportFile(report_path), Home()
    raise_file_limit()
    with ExitStack() as stack:
        listeners = [stack.enter_context(sockets.listen_tcp(listen or "127.0.0.1:0", exposed_ok=False))]
        launch, held = restart.avoid_bad_nodes(launch, home.hosts("bad-nodes"))
        launch = with_snapshot(launch, home)
        folder = home.job(launch.id)
        stack.callback(folder.disown)
        with suppress(OSError):  # the journal says so if the folder cannot be written
            home.create()
            folder.create()
            describe(folder, launch)
            listeners.append(stack.enter_context(sockets.listen_unix(folder.path / "control.sock")))
            stack.callback((folder.path / "control.sock").unlink, missing_ok=True)

        async def main() -> int:
            return await Foreground(launch, home, listeners, quiet).run(notes + held, destination)

        return asyncio.run(main())


class Foreground:
    def __init__(self, launch: Launch, home: Home, listeners: list[socket.socket], quiet: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._terminal = Terminal()
        self._runner = Runner(launch, home, Dialer(launch), self._terminal)
        self._home = home
        self._listeners = listeners
        self._quiet = quiet
        self._read_token = secrets.token_urlsafe(12)
        self._servers: list[Server] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._interrupted = False
        self._impatient = asyncio.Event()

    async def run(self, notes: list[str], destination: ReportFile) -> int:
        runner, terminal = self._runner, self._terminal
        launch = runner.job.launch
        self._handle_signals()
        terminal.on_broken_pipe = lambda: self._loop.is_closed() or self._loop.call_soon_threadsafe(self._output_closed)
        runner.on_event = self._show
        for note in notes:
            terminal.say(f"orch: {note}", verdict.YELLOW)
        if not self._quiet:
            link = f"{sockets.url(self._listeners[0])}/#token={self._read_token}"
            terminal.say(f"orch: job {launch.id}, dashboard at {link}", verdict.DIM)
        # The web stack takes half a second of CPU to import, so it waits for its first caller.
        for listener in self._listeners:
            self._loop.add_reader(listener, self._first_caller)
        self._tasks.append(asyncio.create_task(self._show_progress()))
        runner.begin(launch)
        report = await runner.run()
        await self._write(report, destination)
        closing = asyncio.create_task(self._close(report, destination))
        await asyncio.wait([closing, asyncio.create_task(self._impatient.wait())], return_when=asyncio.FIRST_COMPLETED)
        return report["exit_code"] or 0

    async def _write(self, report: Report, destination: ReportFile) -> None:
        try:
            await asyncio.wait_for(in_thread(lambda: destination.write(report)), 10)
        except OSError as error:
            self._terminal.say(f"orch: the report could not be written: {error.strerror or 'timed out'}", verdict.RED)

    async def _close(self, report: Report, destination: ReportFile) -> None:
        terminal = self._terminal
        notifying = asyncio.create_task(self._runner.finish_notifying(_NOTIFY_LIMIT))
        shown = await (terminal.drain(_LAST_OUTPUT) if report["exit_code"] else terminal.drain(float("inf"), _PAUSE))
        if not shown:
            terminal.say(f"orch: not all output was read; `orch logs {report['id']}` has it", verdict.YELLOW)
        if report["exit_code"] or not self._quiet:
            (title, colour), *rest = verdict.lines(report)
            for text, tint in [(f"orch: {title}", colour), *rest]:
                terminal.say(text, tint)
        await asyncio.gather(notifying, *(server.finish_requests(0.5) for server in self._servers))
        if destination.replaceable and self._runner.report() != report:  # an alert could not be delivered
            await self._write(self._runner.report(), destination)
        await terminal.drain(1)

    def _show(self, event: LogEvent) -> None:
        kind = event["kind"]
        if kind not in _SUMMED_UP and not (self._quiet and kind in _ROUTINE):
            colour = verdict.DIM if kind in _ROUTINE else verdict.RED if kind == "failure" else verdict.YELLOW
            self._terminal.say(f"orch: {event['host'] + ': ' if event['host'] else ''}{event['message']}", colour)

    async def _show_progress(self) -> None:
        job, said = self._runner.job, time.monotonic()
        while not self._quiet:
            await asyncio.sleep(0.25)
            nodes = job.attempt.nodes
            if job.state != "starting":
                said = time.monotonic()
                continue
            late = [node.placement.host.name for node in nodes if not node.workdir and not node.cleanup]
            text = f"orch: {sum(node.connected for node in nodes)} of {count(len(nodes), 'host')} connected"
            text += f", waiting for {late[0]}{f' and {len(late) - 1} more' if late[1:] else ''}" if late else ""
            if self._terminal.interactive:
                self._terminal.status(text)
            elif time.monotonic() - said > 5:
                said = time.monotonic()
                self._terminal.say(text)

    def _handle_signals(self) -> None:
        add = self._loop.add_signal_handler
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # ignored under nohup
                add(number, self._interrupt, number)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            add(number, self._runner.signal, number.name[3:])
        add(signal.SIGTSTP, lambda: self._tasks.append(asyncio.create_task(self._suspend())))

    def _interrupt(self, number: signal.Signals) -> None:
        runner = self._runner
        if runner.ended.is_set():
            self._impatient.set()
        elif self._interrupted and number == signal.SIGINT:
            runner.step(Force())
        else:
            runner.step(Cancel(128 + number, f"cancelled by {number.name}"))
            if number == signal.SIGINT and not runner.job.finished:
                self._terminal.say("orch: stopping; press Ctrl-C again to kill at once", verdict.YELLOW)
        self._interrupted = True

    def _output_closed(self) -> None:
        self._runner.step(Cancel(BROKEN_PIPE, "cancelled because the pipe that took its output was closed"))

    async def _suspend(self) -> None:
        """Ctrl-Z. The nodes get a long lease first, so that they do not take our silence for death."""
        sessions = self._runner.sessions
        for session in sessions:
            session.suspend(True)
        self._terminal.say("orch: suspended; the ranks keep running", verdict.YELLOW)
        await asyncio.sleep(0.1)
        os.kill(os.getpid(), signal.SIGSTOP)
        for session in sessions:
            session.suspend(False)

    def _first_caller(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener)
        self._tasks.append(asyncio.create_task(self._serve()))

    async def _serve(self) -> None:
        await in_thread(lambda: import_module("orch.web.app"))
        from orch.web import access, app

        try:
            control = self._home.token("control")
        except InputError:
            control = ""  # with nowhere to keep a token, nobody has one
        jobs = Jobs(self._home)
        jobs.runners[self._runner.job.launch.id] = self._runner
        application = app.create(jobs, access.Tokens(control, self._read_token))
        self._servers = [app.Server(application, listener) for listener in self._listeners]
