"""How much bulk data may be under way on a link. Pure.

Orders and facts share one stream with output and shipped code, and wait behind whatever is in it. So the window
follows the link's speed, and keeps that wait to about a second.
"""

from __future__ import annotations

SMALLEST, LARGEST = 16 << 10, 1 << 20
_QUICK, _SLOW = 0.5, 1.0  # seconds for data to be answered


class Window:
    def __init__(self) -> None:
        self.size = 4 * SMALLEST

    def answered(self, amount: int, seconds: float) -> None:
        """A whole window that is answered quickly doubles the size, and one that is answered slowly halves it."""
        if seconds < _QUICK:
            self.size = min(self.size + amount, LARGEST)
        elif seconds > _SLOW:
            self.size = max(self.size - amount // 2, SMALLEST)
