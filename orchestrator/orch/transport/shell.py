"""The one remote command. sh, csh and fish all parse it alike, and it holds nothing of the job."""

import shlex

from orch.model.timeouts import BOOT_WAIT

# Behind a cut cable the line may never come, and `read` has no deadline, so it serves only where `timeout` is missing.
SCRIPT = (
    f'line=$(timeout {BOOT_WAIT} head -n 1 2>/dev/null) || {{ [ $? -gt 125 ] && IFS= read -r line; }} && eval "$line"'
)
COMMAND = f"exec sh -c '{SCRIPT}'"


def quote_path(path: str) -> str:
    """For sh, which is left to expand a leading ~."""
    return '"$HOME"' + shlex.quote(path[1:]) if path == "~" or path.startswith("~/") else shlex.quote(path)
