"""sluicebox as a contender: default settings, apart from what the workload names."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

from harness import stubs, tools
from harness.contender import Contender, Stage
from harness.formats import FORMATS
from harness.jobs import Table
from harness.processes import Process, RunFailed, free_port, get, get_json, request, spawn
from harness.results import percentile
from harness.streams import Generator, Stream


class Sluicebox(Contender):
    def __init__(self, stage: Stage, processes: list[Process], admin_ports: list[int]) -> None:
        super().__init__(processes)
        self._stage = stage
        self._admin_ports = admin_ports
        self.instances = range(len(processes))
        self._producer = stage.kafka.producer(linger_ms=0) if stage.workload.gated else None
        self._outcomes: dict[int, Counter[str]] = {}
        self._admin_ms: list[float] = []
        self._admin_failures = 0

    def is_ready(self) -> bool:
        return all(get(port, "/readyz") is not None for port in self._admin_ports)

    def finished_records(self) -> int:
        if self._stage.workload.from_file and self.processes[0].has_finished():
            return self._stage.workload.stream.records
        for port in self._admin_ports:
            if status := get_json(port, "/status"):
                self._outcomes[port] = Counter(status["records"])
        return sum(outcomes.total() for outcomes in self._outcomes.values())

    def status(self, instance: int) -> dict[str, Any]:
        status = get_json(self._admin_ports[instance], "/status")
        if status is None:
            raise RunFailed(f"no answer from /status; see {self.processes[instance].log}")
        return status

    def shares_evenly(self) -> bool:
        share = self._stage.workload.stream.partitions // len(self.instances)
        return self.is_ready() and all(len(self.status(each)["partitions"]) == share for each in self.instances)

    def command(self, text: str) -> None:
        """Sends a control message."""
        assert self._producer is not None, "the workload has no control topic"
        self._producer.produce(f"{self._stage.name}-control", text, partition=0)

    def set_rules(self, instance: int, rules: Table) -> int:
        """Returns their version."""
        reply = request(self._admin_ports[instance], "PUT", "/rules", rules)
        if reply is None:
            raise RunFailed(f"new rules were refused; see {self.processes[instance].log}")
        return int(json.loads(reply)["version"])

    def backfill(self, method: str) -> dict[str, Any]:
        reply = request(self._admin_ports[0], method, "/backfill")
        if reply is None:
            raise RunFailed(f"{method} /backfill failed; see {self.processes[0].log}")
        return dict(json.loads(reply))

    def stop(self) -> None:
        """Lets each process shut down, and takes its last readings on the way."""
        for process in self.processes:
            process.sample()
            process.child.terminate()
            while not process.has_finished():
                process.sample()
                time.sleep(0.02)

    def query_admin(self, stop: threading.Event) -> None:
        for path in cycle(self._stage.workload.admin_queries):
            if stop.wait(0.005):
                return
            began = time.monotonic()
            answered = get(self._admin_ports[0], path) is not None
            if self._is_warm():
                self._admin_ms.append((time.monotonic() - began) * 1000)
                self._admin_failures += not answered

    def _is_warm(self) -> bool:
        return self._outcomes.get(self._admin_ports[0], Counter()).total() >= self._stage.workload.stream.warm_up

    def figures(self) -> dict[str, float]:
        if self._admin_failures:
            raise RunFailed(f"{self._admin_failures} admin queries failed")
        figures = {"dead": float(sum(outcomes["dead"] for outcomes in self._outcomes.values()))}
        if self._admin_ms:
            figures["admin_p99_ms"] = percentile(self._admin_ms, 99)
        return figures


@contextmanager
def start(stage: Stage, binary: Path | None) -> Iterator[Sluicebox]:
    workload = stage.workload
    if workload.gated:
        stage.kafka.create(f"{stage.name}-control", 1)
    if workload.sink == "kafka":
        stage.kafka.create(f"{stage.name}-out", workload.stream.partitions)
    pin = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))] if workload.one_core else []
    ports = [free_port() for _ in range(workload.instances)]
    with ExitStack() as stack:
        schema = FORMATS[workload.format].registered
        registry = stack.enter_context(stubs.serve(lambda _path, _body: schema)) if schema else None
        processes = []
        for number, port in enumerate(ports):
            config = stage.directory / f"sluicebox-{number}.toml"
            settings = _config(stage, port, registry)
            config.write_text("".join(f"{name} = {_toml(value)}\n" for name, value in settings.items()))
            command = [*pin, binary or tools.sluicebox(), "run", config]
            processes.append(stack.enter_context(spawn(command, config.with_suffix(".log"), keep_stdout=False)))
        contender = Sluicebox(stage, processes, ports)
        if workload.gated:
            # Or the first instance to start would have the backlog to itself.
            processes[0].wait_until("one of equals", contender.shares_evenly, every=0.05)
            contender.command("ENABLED")
        stop = threading.Event()
        querying = threading.Thread(target=contender.query_admin, args=[stop])
        querying.start()
        stack.callback(querying.join)
        stack.callback(stop.set)
        yield contender


def _config(stage: Stage, admin_port: int, registry: str | None) -> Table:
    workload = stage.workload
    source: Table = {"key": "record.color", "schema_registry": registry and {"url": registry}}
    source |= FORMATS[workload.format].settings
    if workload.from_file:
        source |= {"type": "file", "path": str(_file(workload.stream))}
    elif workload.kind == "rows":
        source = {}
    else:
        source |= {"type": "kafka", "brokers": stage.kafka.brokers, "topic": stage.topic, "start": "earliest"}
    endpoint = {"url": stage.api.url, "max_in_flight": workload.in_flight, "ca": stage.api.ca and str(stage.api.ca)}
    sinks = {None: None, "stdout": [{"type": "stdout"}], "kafka": [{"type": "kafka", "topic": f"{stage.name}-out"}]}
    base = {
        "name": stage.name,
        "source": source,
        "control": {"type": "kafka", "topic": f"{stage.name}-control"} if workload.gated else None,
        "redis": {"url": f"redis://127.0.0.1:{stage.redis.port}"},
        "admin": {"listen": f"127.0.0.1:{admin_port}"},
        "endpoints": {
            "math": endpoint,
            "down": {"url": f"http://127.0.0.1:{free_port()}"} if workload.has_second_api else None,
        },
        "rules": workload.job.rules,
        "sinks": sinks[workload.sink],
    }
    return {name: value for name, value in _merged(base, workload.config).items() if value is not None}


def _merged(base: Table, changes: Table) -> Table:
    return base | {
        name: _merged(base.get(name, {}), value) if isinstance(value, dict) else value
        for name, value in changes.items()
    }


def _toml(value: object) -> str:
    """Writes tables inline. JSON's strings, numbers and booleans are TOML's too."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_toml(item)}" for name, item in value.items() if item is not None) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def _file(stream: Stream) -> Path:
    path = tools.CACHE / f"{stream.name}.jsonl"
    if not path.exists():
        unfinished = path.with_suffix(".partial")
        with unfinished.open("wb") as file:
            file.writelines(record + b"\n" for _, record in Generator(stream))
        unfinished.rename(path)
    return path
