"""The deadlock rules on snapshots recorded from real jobs; tests/recordings/record.py makes them."""

import json
import pickle
import threading
from types import SimpleNamespace

import pytest

from lab.site import PROGRAMS
from orch.core import hosts
from orch.core.plan import Launch, Plan
from orch.core.spec import JobSpec
from orch.diagnose import deadlock
from orch.diagnose.watch import Watch
from orch_agent import messages as m
from orch_agent.probe import recorder

CULPRITS = {"ddp-uneven": [2], "deepspeed-uneven": [2], "cycle": [0], "lone-collective": [1], "destroyed": [1]}


def recording(name):
    return dict(enumerate(json.loads((PROGRAMS.parent / f"recordings/{name}.json").read_text())))


def find(views, exited=None):
    exited = exited or {}
    return deadlock.find(deadlock.Evidence(views, exited, 3 - len(exited), dict.fromkeys(range(3), "n1")))


@pytest.mark.parametrize("name", CULPRITS)
def test_recorded_deadlocks(name):
    finding = find(recording(name))
    assert (finding.cause.ranks, finding.may_kill) == (CULPRITS[name], True)


@pytest.mark.parametrize("name", CULPRITS)
def test_a_rank_without_a_snapshot_proves_nothing(name):
    views = recording(name)
    del views[CULPRITS[name][0]]
    assert find(views) is None


@pytest.mark.parametrize("change", [{"helpers": True}, {"issued": {}}, {"blocked": ""}])
def test_a_cycle_needs_every_link_proven(change):
    views = recording("cycle")
    views[0] |= change
    assert find(views) is None


def test_on_nccl_only_an_exited_member_may_kill():
    views = {
        rank: view | {"backend": "nccl", "blocked": "device"} for rank, view in recording("deepspeed-uneven").items()
    }
    assert (find(views).cause.ranks, find(views).may_kill) == ([2], False)
    gone = {2: views.pop(2)["issued"]}
    assert (find(views, gone).cause.ranks, find(views, gone).may_kill) == ([2], True)


def test_a_finding_counts_only_when_every_witness_confirms_it_a_second_later():
    listed = hosts.parse("n[0-2] slots=1", "").hosts
    watch = Watch(Plan(Launch("id", JobSpec(script="x"), listed, "python"), listed, 1), 0)

    def beat(now, serials):
        for rank, serial in serials.items():
            watch.hear(rank, m.Beat(now, now, [[rank, m.RECORDED, 5, serial, True]], {}, False), now)
        return watch.deadlock(now)

    for rank, view in recording("cycle").items():
        watch.hear(rank, m.Snapshot(rank, 1, view), 0)
    everyone = {0: 1, 1: 1, 2: 1}
    assert beat(0, everyone) is None and beat(0.9, everyone) is None
    assert beat(1.1, {1: 1, 2: 1}) is None
    assert beat(1.2, {0: 0}) is None and beat(1.3, everyone) is None  # it moved, so the wait starts again
    assert beat(2.4, everyone).cause.ranks == [0]


def test_nccls_recorder_is_read_without_stack_traces_and_past_coalesced_entries(monkeypatch):
    """Against a stand-in with the fields of torch's FlightRecorder, since there is no GPU here."""

    def entry(seq, name, retired):
        return {"pg_id": 0, "process_group": ("0", "default_pg"), "collective_seq_id": seq, "retired": retired} | {
            "profiling_name": f"nccl:{name}", "input_sizes": [[2, 4]], "input_dtypes": ["Half"], "is_p2p": False
        }  # fmt: skip

    def dump(collectives, stack_traces, only_active):
        assert not stack_traces
        return pickle.dumps(
            {
                "entries": [
                    entry(1, "allreduce_coalesced", False),
                    entry(2, "broadcast", True),
                    entry(3, "all_reduce", False),
                ]
            }
        )

    status = {"pg_status": {"0": {"last_enqueued_collective": "3", "last_completed_collective": "2"}}}
    native = SimpleNamespace(_dump_nccl_trace=dump, _dump_nccl_trace_json=lambda *_: json.dumps(status).encode())
    monkeypatch.setitem(recorder.sys.modules, "torch._C._distributed_c10d", native)
    c10d = SimpleNamespace(_world=SimpleNamespace(pg_names={"g": "0"}, pg_group_ranks={"g": {0: 0, 2: 1, 4: 2}}))
    probe = recorder.Recorder(c10d, threading.get_ident())
    assert "snapshot" not in dict(probe.poll(True, 100))
    view = dict(probe.poll(True, 102))["snapshot"]
    assert (view["backend"], view["blocked"], view["groups"]) == ("nccl", "device", {"0": [[0, 5, 2]]})
    assert view["pending"] == [["0", 3, "all_reduce", 8, "Half"]]
