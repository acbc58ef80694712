"""From a job to what each node is told: ranks, argv and environment."""

import hashlib
import posixpath
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from orch.diagnose.scene import Scene
from orch_agent.messages import Prepare, Start

from .envfile import Entry
from .hosts import Host
from .spec import HostSettings, JobSpec

DEEPSPEED_PORT = 29500  # which its users may have opened in a firewall
_TAG_BYTES = 5  # within ownership.TAG_BITS
_DEFAULTS = {"PYTHONUNBUFFERED": "1"}


@dataclass(frozen=True)
class DeepSpeedStyle:
    """How `orch deepspeed` differs from `orch submit`."""

    local_rank_argument: bool = True
    here: bool = False  # the one active host is this machine, whatever its name
    only_node: int | None = None  # --no_ssh: other launchers start the other nodes
    venv_script: str = ""
    cores: str = ""
    log_prefix: str = ""
    index_devices: bool = False  # the slots count into CUDA_VISIBLE_DEVICES, as they always do in `orch submit`


@dataclass(frozen=True)
class Launch:
    """A job with everything resolved that depends on the submitter. It holds secrets."""

    id: str
    spec: JobSpec
    hosts: tuple[Host, ...]  # spares last
    python: str
    attached: bool = True
    forwarded: dict[str, str] = field(default_factory=dict)
    env_files: tuple[Entry, ...] = ()
    environ: dict[str, str] = field(default_factory=dict)  # the submitter's, for ranks on this machine
    files: list[Any] = field(default_factory=list)  # the snapshot, with sync
    slurm: bool = False
    source: str = ""  # Python to run in place of the job's program, for `orch check` and `orch drill`
    deepspeed: DeepSpeedStyle | None = None

    @property
    def lease(self) -> float:
        return self.spec.lease_seconds(self.attached)

    @property
    def active(self) -> tuple[Host, ...]:
        return self.hosts[: len(self.hosts) - self.spec.restart.spares]

    @property
    def spares(self) -> tuple[Host, ...]:
        return self.hosts[len(self.active) :]

    def runs_here(self, host: Host) -> bool:
        return (host.local and not self.slurm) or bool(self.deepspeed and self.deepspeed.here)

    def tag(self, attempt: int, node: int) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.id} {attempt} {node}".encode()).digest()[:_TAG_BYTES])

    def to_json(self, pool: Sequence[Host] = ()) -> dict[str, Any]:
        """`pool` has the hosts that the job may yet be given."""
        may_run_here = any(map(self.runs_here, (*self.hosts, *pool)))
        return {item.name: getattr(self, item.name) for item in fields(self)} | {
            "spec": self.spec.model_dump(exclude_unset=True),
            "hosts": [host_to_json(host) for host in self.hosts],
            "env_files": [asdict(entry) for entry in self.env_files],
            # Only ranks on this machine get the submitter's whole environment.
            "environ": self.environ if may_run_here else {},
            "deepspeed": self.deepspeed and asdict(self.deepspeed),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Launch":
        parsed: dict[str, Any] = {
            "spec": JobSpec.model_validate(data["spec"]),
            "hosts": tuple(Host(**host) for host in data["hosts"]),
            "env_files": tuple(Entry(**entry) for entry in data["env_files"]),
            "deepspeed": data["deepspeed"] and DeepSpeedStyle(**data["deepspeed"]),
        }
        return cls(**data | parsed)


def host_to_json(host: Host) -> dict[str, Any]:
    return {"name": host.name, "slots": list(host.slots), "user": host.user, "port": host.port}


@dataclass(frozen=True)
class Seat:
    """A host's place in one attempt."""

    index: int
    host: Host
    ranks: range


class Plan:
    def __init__(self, launch: Launch, hosts: Sequence[Host], attempt: int) -> None:
        self.launch = launch
        self.hosts = tuple(hosts)
        self.attempt = attempt
        self.world_size = 0
        self.seats: list[Seat] = []  # those that this launcher starts
        self.host_of: dict[int, str] = {}
        only = launch.deepspeed.only_node if launch.deepspeed else None
        for index, host in enumerate(hosts):
            ranks = range(self.world_size, self.world_size + (1 if launch.spec.per_node else len(host.slots)))
            self.world_size = ranks.stop
            self.host_of.update(dict.fromkeys(ranks, host.name))
            if only in (None, index):
                self.seats.append(Seat(index, host, ranks))
        self.scene = Scene(launch.id, self.host_of)

    def settings(self, host: Host) -> HostSettings:
        return self.launch.spec.hosts.get(host.name) or HostSettings.model_construct()

    def python(self, host: Host) -> str:
        return self.settings(host).python or self.launch.python

    def prepare(self, seat: Seat) -> Prepare:
        launch, spec = self.launch, self.launch.spec
        if launch.source:
            argv = ["-c", launch.source]
        elif isinstance(spec.command, str):
            argv = ["sh", "-c", spec.command.rstrip() + (' "$@"' if spec.args else ""), "sh"]
        else:
            argv = spec.command or (["-u", "-m", spec.module] if spec.module else ["-u", spec.script or ""])
        return Prepare(
            workdir=self.settings(seat.host).workdir or spec.workdir,
            python=self.python(seat.host),
            argv=argv,
            needs_python=bool(launch.source) or not spec.command,
            script="" if launch.source else spec.script or "",
            steps=[step for _, step in self.layers(seat.host)],
            slots=list(seat.host.slots),
            devices="set" if launch.deepspeed and not launch.deepspeed.index_devices else "index",
            listen=spec.master_port or 0 if seat.index == 0 else -1,
            sync={"job": launch.id, "files": launch.files} if spec.sync else {},
            preferred_port=DEEPSPEED_PORT if launch.deepspeed and self.attempt == 1 else 0,
        )

    def layers(self, host: Host) -> list[tuple[str, list[Any]]]:
        """The steps of orch_agent.environment, each with where it comes from. Later ones win."""
        launch, own = self.launch, self.settings(host)
        layers: list[tuple[str, list[Any]]] = []
        if launch.runs_here(host):
            layers.append(("this shell", ["replace", launch.environ]))
        if launch.deepspeed and launch.deepspeed.venv_script:
            layers.append(("--venv_script", ["setup", launch.deepspeed.venv_script]))
        layers += [("orch's default", ["default", _DEFAULTS]), ("forwarded", ["set", launch.forwarded])]
        layers += [(entry.source, ["expand", entry.name, entry.parts]) for entry in launch.env_files]
        layers += [("env", ["set", launch.spec.env]), (f"hosts.{host.name}.env", ["set", own.env])]
        if folder := posixpath.dirname(self.python(host)):
            layers.append(("python", ["path", folder]))
        if setup := launch.spec.setup if own.setup is None else own.setup:
            layers.append(("setup", ["setup", setup]))
        return layers

    def start(self, seat: Seat, master: str, port: int) -> Start:
        style = self.launch.deepspeed or DeepSpeedStyle(local_rank_argument=False)
        ranks = []
        for rank in seat.ranks:
            variables = self.variables(seat, rank, master, str(port))
            first = [f"--local_rank={variables['LOCAL_RANK']}"] if style.local_rank_argument else []
            ranks.append([rank, first + self.launch.spec.args, variables])
        shared = len(self.hosts) > 1 and not all(host.local for host in self.hosts)
        return Start(ranks, master, self.world_size, shared, self.launch.spec.probe, style.cores, style.log_prefix)

    def variables(self, seat: Seat, rank: int, master: str, port: str) -> dict[str, str]:
        local_size, nodes = len(seat.ranks), len(self.hosts)
        values = {
            "RANK": rank,
            "LOCAL_RANK": rank % local_size if self.launch.deepspeed else rank - seat.ranks.start,
            "WORLD_SIZE": self.world_size,
            "MASTER_ADDR": master,
            "MASTER_PORT": port,
            "LOCAL_SIZE": local_size,
            "CROSS_RANK": seat.index,
            "CROSS_SIZE": nodes,
            "LOCAL_WORLD_SIZE": local_size,
            "GROUP_RANK": seat.index,
            "GROUP_WORLD_SIZE": nodes,
            "NODE_RANK": seat.index,
            "TORCHELASTIC_RUN_ID": self.launch.id,
            "TORCHELASTIC_RESTART_COUNT": self.attempt - 1,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "ORCH_JOB_ID": self.launch.id,
            "ORCH_ATTEMPT": self.attempt,
            "ORCH_SLOTS": len(seat.host.slots),
        }
        return {name: str(value) for name, value in values.items()}
