"""A network device, `slow`, that hands each packet back to the kernel after so many seconds."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000

if __name__ == "__main__":
    device, delay, held = os.open("/dev/net/tun", os.O_RDWR), float(sys.argv[1]), deque()
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"slow", IFF_TUN | IFF_NO_PI))
    print("ready", flush=True)
    while True:
        if select.select([device], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]:
            held.append((time.monotonic() + delay, os.read(device, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])
