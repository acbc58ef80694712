"""The flags that say how to launch a job, whatever the job is."""

from dataclasses import dataclass

from orch.model.text import InputError


@dataclass(frozen=True)
class Manner:
    detach: bool = False
    dry_run: bool = False
    as_json: bool = False
    report: str | None = None
    listen: str | None = None
    quiet: bool = False
    ranks: str | None = None  # whose output to show
    plain: bool = False  # others write to the terminal too, so it is neither redrawn nor read
    owner: int = 0  # the pid of a parent that the job must not outlive

    def check(self, slurm: bool, pooled: bool) -> None:
        if self.detach and slurm:
            raise InputError(
                "--detach cannot be combined with --slurm, whose allocation ends with this command; use sbatch"
            )
        if self.detach and self.report:
            raise InputError("--detach returns before there is a report; get it with `orch wait --json`")
        if self.detach and self.ranks:
            raise InputError("--detach shows no output; give --ranks to `orch logs`")
        if pooled and (not self.detach or self.dry_run):
            raise InputError("this job draws on a server's pool, so it needs --detach and cannot have --dry-run")
        if self.as_json and not self.dry_run:
            raise InputError("--json goes with --dry-run; for the report of a run, use --report FILE")
