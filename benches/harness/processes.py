"""Child processes: starting them, stopping them, and reading their CPU time and memory from Linux."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any


class RunFailed(Exception):
    """One run cannot give a figure. The others go on."""


class Process:
    """A child together with its descendants."""

    def __init__(self, child: subprocess.Popen[bytes], log: Path) -> None:
        self.child = child
        self.log = log
        self.started = time.monotonic()
        self._cpu_seconds = {child.pid: 0.0}
        self._peak_bytes: dict[int, int] = {}
        self._searched = self.started

    def sample(self) -> None:
        """Reads the counters. A process that has gone keeps its last reading."""
        if time.monotonic() - self._searched > 0.5:
            self._find_descendants()
        for pid in self._cpu_seconds:
            with suppress(OSError, IndexError):
                # The id of a process's CPU clock, as clock_getcpuclockid(3) makes it: finer than /proc's ticks.
                self._cpu_seconds[pid] = time.clock_gettime(~pid << 3 | 2)
                status = Path(f"/proc/{pid}/status").read_text()
                self._peak_bytes[pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024

    def _find_descendants(self) -> None:
        self._searched = time.monotonic()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError, IndexError):
                session = int(stat.read_text().rpartition(")")[2].split()[3])
                if session == self.child.pid:
                    self._cpu_seconds.setdefault(int(stat.parent.name), 0.0)

    @property
    def cpu_seconds(self) -> float:
        return sum(self._cpu_seconds.values())

    @property
    def peak_bytes(self) -> int:
        return sum(self._peak_bytes.values())

    def has_finished(self) -> bool:
        """Whether it exited with 0; any other exit fails the run. It is not reaped, so its CPU clock stays."""
        end = os.waitid(os.P_PID, self.child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if end is not None and end.si_status != 0:
            raise RunFailed(f"exited with {end.si_status}; see {self.log}")
        return end is not None

    def wait_until(self, what: str, holds: Callable[[], bool], every: float = 0.005) -> None:
        deadline = time.monotonic() + 90
        while not holds():
            if self.has_finished() or time.monotonic() > deadline:
                raise RunFailed(f"never became {what}; see {self.log}")
            time.sleep(every)


def cpu_seconds(processes: Sequence[Process]) -> float:
    for process in processes:
        process.sample()
    return sum(process.cpu_seconds for process in processes)


@contextmanager
def spawn(
    command: Sequence[object],
    log: Path,
    *,
    environment: Mapping[str, str] | None = None,
    keep_stdout: bool = True,
    grace_seconds: float = 0,
) -> Iterator[Process]:
    """Runs a command in a session of its own, which ends with the block."""
    with log.open("ab") as file:
        child = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=file if keep_stdout else subprocess.DEVNULL,
            stderr=file,
            # Everything is on loopback, so no contender may be sent through a proxy.
            env={**os.environ, "no_proxy": "*", **(environment or {})},
            cwd=log.parent,
            start_new_session=True,
        )
    try:
        yield Process(child, log)
    finally:
        if grace_seconds:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(grace_seconds)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


_ports_given: set[int] = set()


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port: int = server.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def request(port: int, method: str, path: str, body: object = None) -> bytes | None:
    """The body of a 2xx answer, or None if there is no such answer."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        text = None if body is None else json.dumps(body).encode()
        connection.request(method, path, text, {"content-type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
        return reply if response.status // 100 == 2 else None
    except OSError:
        return None
    finally:
        connection.close()


def get(port: int, path: str) -> bytes | None:
    return request(port, "GET", path)


def get_json(port: int, path: str) -> dict[str, Any] | None:
    body = get(port, path)
    return None if body is None else dict(json.loads(body))
