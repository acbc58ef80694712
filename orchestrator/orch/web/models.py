"""The types of the REST API, for validation and for OpenAPI."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from orch.core.spec import JobSpec, SignalName, Text
from orch.model.cause import Kind

State = Literal["planned", "queued", "starting", "running", "stopping", "succeeded", "failed", "cancelled", "unknown"]
RankState = Literal["pending", "running", "stopping", "succeeded", "stopped", "failed", "victim", "lost"]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Submission(Body):
    job: JobSpec
    hostfile: str | None = Field(None, description="The text of a hostfile.")
    nodes: Annotated[int, Field(ge=1)] | None = Field(None, description="Whole nodes from the pool.")
    include: str = ""
    exclude: str = ""
    folder: Text | None = Field(None, description="What paths are relative to. Default: the server's folder.")
    environ: (
        dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]] | None
    ) = Field(None, description="The submitter's environment, for forward_env and local ranks. Default: the server's.")

    @model_validator(mode="after")
    def _one_source_of_hosts(self) -> Self:
        if (self.hostfile is None) == (self.nodes is None):
            raise ValueError("give exactly one of hostfile and nodes")
        if self.nodes and (self.include or self.exclude):
            raise ValueError("include and exclude need a hostfile")
        return self


class CancelOrder(Body):
    force: bool = Field(False, description="KILL at once, without the grace.")


class SignalOrder(Body):
    signal: SignalName


class Problem(BaseModel):
    detail: str


class BriefCause(BaseModel):
    kind: Kind
    message: str


class Cause(BriefCause):
    exit_code: int
    ranks: list[int]
    hosts: list[str]
    detail: str
    next_step: str
    certain: bool


class Node(BaseModel):
    host: str
    ranks: list[int]
    cleanup: Literal["confirmed", "unreachable", "unkillable"] | None
    pids: list[int] = Field(description="Those that KILL could not end.")
    slots: list[int]
    workdir: str
    states: list[RankState]


class PastAttempt(BaseModel):
    attempt: int
    hosts: list[str]
    cause: Cause


class Notice(BaseModel):
    kind: str
    time: float
    message: str


class Master(BaseModel):
    addr: str
    port: int


class Kill(BaseModel):
    hosts: list[str]
    message: str


class Basics(BaseModel):
    format: int
    id: str
    name: str
    state: State
    exit_code: int | None
    attempts: int
    world_size: int
    created: float
    started: float | None
    ended: float | None


class Summary(Basics):
    hosts: str
    cause: BriefCause | None


class Report(Basics):
    cause: Cause | None
    nodes: list[Node]
    kill: Kill | None = Field(None, description="Where the stop signal was not enough, in the last attempt.")
    master: Master | None
    spares: list[str]
    history: list[PastAttempt]
    warnings: list[Notice]
    detached: bool
    coordinator: str


class Page(BaseModel):
    jobs: list[Summary]
    total: int
    next: int | None = Field(description="The offset of the next page.")


class StackGroup(BaseModel):
    ranks: list[int]
    hosts: list[str]
    where: str
    note: str
    stack: str


class Stacks(BaseModel):
    live: bool = Field(description="False for those saved before a deadlock or stall was ended.")
    groups: list[StackGroup]


class Sample(BaseModel):
    time: float
    cpu: float = Field(0, description="Cores.")
    memory: float = Field(0, description="Resident bytes.")
    collectives: float = Field(description="Per second, on the busiest rank.")
    gpu: float | None = Field(None, description="Mean use in per cent.")
    gpu_memory: float | None = None


class NodeUse(BaseModel):
    host: str
    slots: int | None = Field(description="Null outside the pool.")
    used: int
    jobs: list[str]
    health: Literal["ok", "idle", "silent", "offline", "bad"] = Field(description="Idle hosts are not contacted.")
    reason: str | None


class Nodes(BaseModel):
    nodes: list[NodeUse]
