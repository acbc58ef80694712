"""The one remote command. sh, csh and fish all parse it alike, and it holds nothing of the job."""

from orch.model.timeouts import BOOT_WAIT

# Behind a cut cable the line may never come, and `read` has no deadline, so it serves only where `timeout` is missing.
SCRIPT = (
    f'line=$(timeout {BOOT_WAIT} head -n 1 2>/dev/null) || {{ [ $? -gt 125 ] && IFS= read -r line; }} && eval "$line"'
)
COMMAND = f"exec sh -c '{SCRIPT}'"
