"""The Redis and the API, both started afresh for each run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from harness import tools
from harness.processes import Process, RunFailed, free_port, get_json, is_listening, spawn


@dataclass(frozen=True)
class ApiMode:
    delay_ms: int = 0
    #: Each call waits up to this much longer.
    jitter_ms: int = 0
    #: Calls beyond this many at once are answered 429.
    capacity: int | None = None
    tls: Literal["http/1.1", "h2"] | None = None


@dataclass(frozen=True)
class Api:
    port: int
    stats_port: int
    ca: Path | None

    @property
    def url(self) -> str:
        return f"{'https' if self.ca else 'http'}://127.0.0.1:{self.port}"

    def stats(self) -> dict[str, Any]:
        stats = get_json(self.stats_port, "/stats")
        if stats is None:
            raise RunFailed("the API stopped answering")
        return stats


@contextmanager
def api(mode: ApiMode, directory: Path) -> Iterator[Api]:
    tls = tools.certificates() if mode.tls else None
    server = Api(free_port(), free_port(), tls / "ca.pem" if tls else None)
    settings = {
        "port": server.port,
        "stats_port": server.stats_port,
        "delay_ms": mode.delay_ms,
        "jitter_ms": mode.jitter_ms,
        "capacity": mode.capacity,
        "tls": tls and {"certificate": f"{tls}/server.pem", "key": f"{tls}/server.key", "http2": mode.tls == "h2"},
    }
    with spawn([tools.api(), json.dumps(settings)], directory / "api.log") as process:
        process.wait_until("reachable", partial(is_listening, server.stats_port))
        yield server


@dataclass(frozen=True)
class Redis:
    #: That of the one server, or of the first of a cluster's three.
    port: int
    servers: list[Process]


@contextmanager
def redis(directory: Path, *, cluster: bool) -> Iterator[Redis]:
    ports = [free_port() for _ in range(3 if cluster else 1)]
    with ExitStack() as stack:
        processes = []
        for port in ports:
            command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
            if cluster:
                command += ["--cluster-enabled", "yes", "--cluster-port", free_port()]
                command += ["--cluster-config-file", f"nodes-{port}.conf"]
            processes.append(stack.enter_context(spawn(command, directory / f"redis-{port}.log")))
            processes[-1].wait_until("reachable", partial(is_listening, port))
        if cluster:
            tools.run("redis-cli", "--cluster", "create", *(f"127.0.0.1:{port}" for port in ports), "--cluster-yes")
            for port, process in zip(ports, processes, strict=True):
                process.wait_until("part of a cluster", partial(_cluster_is_up, port))
        yield Redis(ports[0], processes)


def _cluster_is_up(port: int) -> bool:
    return "cluster_state:ok" in tools.run("redis-cli", "-h", "127.0.0.1", "-p", str(port), "cluster", "info")
