"""`sync_dir`: bringing the code in a folder up to date, and losing nothing that a job or a person wrote there."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress

from ..protocol.messages import SyncFile
from . import layout
from .layout import Shipped, SyncedFolder


def update(folder: SyncedFolder, job: str, files: list[SyncFile], replace: Callable[[str, SyncFile], None]) -> str:
    """Returns a warning, if any file was in the way."""
    earlier_job, earlier = folder.read_manifest()
    for name in earlier.keys() - {file.path for file in files}:
        if earlier[name].written and folder.is_as_shipped(name, earlier[name]):
            os.unlink(f"{folder.path}/{name}")
    manifest: dict[str, Shipped] = {}
    kept, moved = [], []
    for file in files:
        path, content, before = f"{folder.path}/{file.path}", file.digest or file.target, earlier.get(file.path)
        if file.path.partition("/")[0] == layout.NOTES:
            continue
        if not content:
            os.makedirs(path, exist_ok=True)
            continue
        foreign = os.path.lexists(path) and not folder.is_as_shipped(file.path, before)
        same = (os.path.isfile(path) or os.path.islink(path)) and _content(path, before, foreign) == content
        if earlier_job and foreign and (not before or before.content == content):
            # A job wrote it, and what arrives may be an older copy, such as a checkpoint that was fetched.
            kept += [file.path] * (not same)
            manifest.update({file.path: before} if before else {})
        elif same and (file.target or os.stat(path).st_mode & 0o777 == file.mode):
            manifest[file.path] = layout.shipped(folder.path, file, written=bool(before and before.written))
        else:
            if foreign and not same:
                os.makedirs(os.path.dirname(saved := f"{folder.notes}/replaced/{job}/{file.path}"), exist_ok=True)
                os.rename(path, saved)
                moved.append(file.path)
            replace(path, file)
            manifest[file.path] = layout.shipped(folder.path, file, written=not same or bool(before and before.written))
    folder.write_manifest(job, manifest)
    with suppress(OSError):  # it would only be missing from `orch folders`
        os.makedirs(os.path.dirname(entry := registry_entry(folder.path)), exist_ok=True)
        os.symlink(folder.path, entry)
    warnings = [f"{_some(kept)} was written in {folder.path}, so yours does not replace it"] if kept else []
    warnings += [f"{_some(moved)} differed from yours, and was moved to {folder.notes}/replaced/{job}"] if moved else []
    return "; ".join(warnings)


def registry_entry(path: str) -> str:
    return f"{layout.data_root()}/lasting/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"


def _content(path: str, before: Shipped | None, foreign: bool) -> str:
    return before.content if before and not foreign else layout.content_of(path)


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1:,} more)" if names[1:] else "")
