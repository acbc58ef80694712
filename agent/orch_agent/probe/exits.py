"""Learning the status of a sys.exit while the process is still alive.

Python keeps that status in C, and then waits for threads and exit hooks, which may never end. It offers no hook there.
But it reads the exception's `code` first, and at that moment the main thread has no Python frame, as it has whenever a
script reads `code` itself. So `code` is replaced by a property that behaves alike.
"""

from __future__ import annotations

import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def watch(on_exit: Callable[[SystemExit, str], None]) -> None:
    """`on_exit` also gets the file that called sys.exit, where the exception has no traceback to tell it."""
    attributes = gc.get_referents(vars(SystemExit))[0]
    stored = attributes["code"]

    def code(error: SystemExit) -> Any:
        if sys._getframe().f_back is None:
            on_exit(error, _Exit.caller)
        return stored.__get__(error)

    attributes["code"] = property(code, stored.__set__, stored.__delete__, stored.__doc__)
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()
    if sys.version_info < (3, 12):
        sys.exit = _Exit(sys.exit)


class _Exit:
    """Before Python 3.12, sys.exit makes no exception object unless something catches it. So this does."""

    __module__, __name__ = "sys", "exit"
    caller = ""

    def __init__(self, real: Callable[..., Any]) -> None:
        self.__wrapped__, self.__doc__, self.__qualname__ = real, real.__doc__, "exit"

    def __call__(self, *arguments: Any) -> Any:
        try:
            self.__wrapped__(*arguments)
        except SystemExit as error:
            error.__traceback__, caller = None, sys._getframe().f_back
            _Exit.caller = caller.f_code.co_filename if caller else ""
            raise

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return "exit"
