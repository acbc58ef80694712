"""Telling a thread that is blocked from one that is working."""

import ctypes
import time


class Motion:
    """Whether the main thread has run any Python since the last look.

    Comparing frames cannot tell: a loop that spends its time in one call is always found at that call. So Python is
    given a pending call, which it makes at the main thread's next bytecode. The call is libc's sem_post, which runs
    no Python itself, so tracers and profilers see nothing.
    """

    def __init__(self, main: int) -> None:
        self._libc = libc = ctypes.PyDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(libc.malloc(64))  # never freed, since the call may come during exit
        libc.sem_init(self._semaphore, 0, 0)
        self._asked = False
        self._clock = time.pthread_getcpuclockid(main)
        self._cpu = self._looked = 0.0
        self.idle = True

    def moved(self, now: float) -> bool:
        cpu = time.clock_gettime(self._clock)
        self.idle = cpu - self._cpu < 0.001 * (now - self._looked)
        self._cpu, self._looked = cpu, now
        if self._asked and self._libc.sem_trywait(self._semaphore):
            return False
        self._asked = not self._libc.Py_AddPendingCall(self._libc.sem_post, self._semaphore)
        return True
