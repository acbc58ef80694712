"""Imported by a rank, it keeps what the probe last read while the rank was still. See tests/recordings/record.py."""

import json
import os
from pathlib import Path

from _orch_probe import snapshot, watch

kept, build, inside = {}, snapshot.build, watch.Watch._inside


def save(**news):
    kept.update(news)
    Path(f"recording.{os.environ['RANK']}").write_text(json.dumps(kept, default=list))


def building(trace, host):
    channels = [channel._replace(members=list(channel.members))._asdict() for channel in trace.reading.channels]
    found = {"reading": trace.reading._asdict() | {"channels": channels}, "host": host._asdict()}
    if host.still:
        save(**{"exit" if host == type(host)(still=True) else "still": found})
    return build(trace, host)


def answering(self):
    save(inside=inside(self))
    return kept["inside"]


snapshot.build, watch.Watch._inside = building, answering
