"""A command's exit status."""

import sys
from collections.abc import Callable

USAGE, NO_COORDINATOR, BROKEN_PIPE = 2, 255, 141


def run_guarded(command: Callable[[], object]) -> int:
    """The command's exit status, with expected errors as messages."""
    from orch.model.text import InputError, printable

    try:
        result = command()
        return result if isinstance(result, int) else 0
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BrokenPipeError:
        return BROKEN_PIPE
    except Exception as error:
        from orch.runtime.client import Unreachable
        from orch.runtime.runner import InternalError
        from orch.store.catalog import NoSuchJob
        from orch.store.disk import DiskHangs
        from orch.store.folder import DamagedJob

        if not isinstance(error, InputError | NoSuchJob | DamagedJob | Unreachable | DiskHangs | InternalError):
            raise
        for line in str(error).splitlines():
            print(f"orch: {printable(line)}", file=sys.stderr)
        return NO_COORDINATOR if isinstance(error, Unreachable | DiskHangs | InternalError) else USAGE
