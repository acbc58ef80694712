"""One adapter for each of torch's flight recorders. They are private to torch, so nothing in them is assumed."""

from __future__ import annotations

import json
import math
import pickle
import re
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ..protocol.evidence import Call

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather", "scatter")
_OPS_WITHOUT_DATA = ("barrier", "send", "recv")
_WIDTHS = {
    "Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8, "Double": 8,
}  # fmt: skip


class Record(NamedTuple):
    """A call, with the peer still as a rank within the group."""

    call: Call
    group: str  # the process group's name
    group_id: int  # tells a group from an earlier one of its name
    created: float
    thread: str


def _elements(shapes: list[list[int]] | None) -> int:
    return sum(math.prod(shape) for shape in shapes or [])


class Recorder:
    backend = ""
    nccl = False
    queries_device = False  # a dump makes CUDA calls
    _function = "_dump_fr_trace"

    def __init__(self) -> None:
        self._options: dict[str, str] = {}

    def exists(self, native: Any) -> bool:
        return hasattr(native, self._function) and hasattr(native, self._function + "_json")

    def status(self, native: Any) -> dict[str, tuple[int, int]]:
        """The latest issued and finished call by group id. It takes microseconds and never touches the device."""
        rows = json.loads(getattr(native, self._function + "_json")(False, False, **self._options)).get("pg_status")
        return {
            f"{self.backend}:{group}": (int(row["last_enqueued_collective"]), int(row["last_completed_collective"]))
            for group, row in (rows or {}).items()
        }

    def dump(self, native: Any) -> list[dict[str, Any]]:
        # Never with stack traces: that imports torch._inductor from this thread and can crash the job.
        return list(
            pickle.loads(getattr(native, self._function)(True, False, False, **self._options)).get("entries", [])
        )

    def records(self, entries: list[dict[str, Any]]) -> list[Record]:
        return [self._record(entry) for entry in entries]

    def _record(self, entry: dict[str, Any]) -> Record:
        title = entry["profiling_name"].partition(":")[2].lower()
        words = title.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
        op = next((op for op in (*_OPS_WITHOUT_DATA, *_OPS) if op in words), "")
        transfer = op in ("send", "recv")
        peer = re.search(r"(?:->|<-)([0-9]+)$", title)
        dtype = "".join((entry.get("input_dtypes") or entry.get("output_dtypes") or [])[:1])
        elements = _elements(entry.get("input_sizes") or entry.get("output_sizes"))
        batch = title.endswith("coalesced")
        call: Call = {
            "group": "",
            "seq": 0 if transfer else entry["collective_seq_id"],
            "op": op,
            "name": op or title,
            "size": "" if batch or "sparse" in title else self._size(op, entry, elements, dtype),
            "elements": 0 if op == "barrier" else elements,
            "dtype": dtype,
            "peer": int(peer[1]) if peer else -1,
            "number": 0,
            "batch": entry["record_id"] + 1 if batch else 0,
            "done": bool(entry.get("retired", True)),
            "awaited": False,
            "repeats": 0,
        }
        if op == "barrier" and self.nccl:
            call["op"], call["size"] = "all_reduce", f"{elements or 1} {dtype or 'Float'}"
        created = entry["time_created_ns"] / 1e9
        return Record(call, str(entry["process_group"][0]), entry["pg_id"], created, str(entry.get("thread_id")))

    def _size(self, op: str, entry: dict[str, Any], elements: int, dtype: str) -> str:
        """A reduction needs one type on all members. A copy needs only the same number of bytes."""
        if op in ("all_reduce", "reduce", "reduce_scatter"):
            return f"{elements} {dtype}"
        if op == "all_gather" and self.nccl:
            elements = _elements(entry.get("output_sizes"))  # the members' own parts may differ
        return f"{elements * _WIDTHS[dtype]} bytes" if op in ("all_gather", "broadcast") and dtype in _WIDTHS else ""


class Gloo(Recorder):
    backend = "gloo"

    def records(self, entries: list[dict[str, Any]]) -> list[Record]:
        # Most versions leave sends and receives out, and the others retire one only when the script waits for it.
        return super().records([e for e in entries if not e.get("is_p2p") and e["profiling_name"].startswith("gloo:")])


class Nccl2(Recorder):
    """The backend that "nccl" means from torch 2.15."""

    nccl = True

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._options = {"backend": backend}

    def exists(self, native: Any) -> bool:
        return super().exists(native) and "backend" in (native._dump_fr_trace.__doc__ or "")

    def records(self, entries: list[dict[str, Any]]) -> list[Record]:
        """Batches of sends and receives are not marked. In a rank that has finished any, all are taken for one."""
        records = super().records(entries)
        transfers = [record.call for record in records if not record.call["seq"]]
        if any(call["done"] for call in transfers):
            for call in transfers:
                call["batch"] = 1
        return records


class Nccl(Recorder):
    """The backend that "nccl" means up to torch 2.14."""

    backend = "nccl"
    nccl = queries_device = True
    _function = "_dump_nccl_trace"

    def records(self, entries: list[dict[str, Any]]) -> list[Record]:
        """The parts of a batch never retire. An entry without tensors follows them, and retires for them all."""
        records: dict[int, Record] = {}
        parts: dict[tuple[int, int, int], list[int]] = {}  # the entries that share a group and both of its numbers
        for index, entry in enumerate(entries):
            record = self._record(entry)
            numbers = entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]
            if not record.call["batch"] or entry.get("input_sizes"):
                records[index] = record
                parts.setdefault(numbers, []).append(index)
                continue
            batch = parts.pop(numbers, [])
            transfers = [records[part].call for part in batch if not records[part].call["seq"]]
            for call in transfers:
                call["done"], call["batch"] = record.call["done"], record.call["batch"]
            # After sends and receives, the last entry bears the number of the collective before them.
            if not transfers and index:
                for part in batch:
                    del records[part]
                records[index] = record
        return list(records.values())


RECORDERS = {recorder.backend: recorder for recorder in (Gloo(), Nccl(), Nccl2("nccl2"), Nccl2("nccl-lazy"))}
