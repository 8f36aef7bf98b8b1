"""Two network namespaces, joined by a link that delays every packet. It needs root and iproute2.

The packets pass through this process, because not every kernel has `netem`.
"""

import collections
import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 9000
SSH = Path(__file__).parents[1] / "scripts/namespaces"


def is_possible() -> bool:
    return os.geteuid() == 0 and bool(shutil.which("ip")) and os.path.exists("/dev/net/tun")


class Link:
    def launcher(self, horovodrun: Path, ranks: int) -> list[object]:
        """Puts the first half of the ranks on one side, and the second on the other."""
        hosts = ",".join(f"10.77.0.{n}:{ranks // 2}" for n in (1, 2))
        return [
            *("ip", "netns", "exec", "de-host1", "env", f"PATH={SSH}:{os.environ['PATH']}"),
            *(horovodrun, "--gloo", "--disable-cache", "--network-interface", "cable"),
            *("-np", ranks, "-H", hosts),
        ]


@contextlib.contextmanager
def delayed(seconds: float) -> Iterator[Link]:
    """Delays by `seconds` in each direction."""
    with contextlib.ExitStack() as stack:
        ends, done = [_make_host(n, stack) for n in (1, 2)], threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, seconds, done))
        relay.start()
        stack.callback(relay.join)
        stack.callback(done.set)
        yield Link()


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _make_host(number: int, stack: contextlib.ExitStack) -> int:
    host = f"de-host{number}"
    _ip(f"netns add {host}")
    stack.callback(_ip, f"netns del {host}")
    end = os.open("/dev/net/tun", os.O_RDWR)
    stack.callback(os.close, end)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH", host.encode(), IFF_TUN | IFF_NO_PI))
    _ip(f"link set {host} netns {host} name cable")
    _ip(f"-n {host} address add 10.77.0.{number}/24 dev cable")
    _ip(f"-n {host} link set cable mtu {MTU} txqueuelen 10000 up")
    _ip(f"-n {host} link set lo up")
    return end


def _relay(ends: list[int], seconds: float, done: threading.Event) -> None:
    under_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while not done.is_set():
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.1
        for end in select.select(ends, [], [], wait)[0]:
            under_way.append((time.monotonic() + seconds, sum(ends) - end, os.read(end, MTU)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])
