"""What the browser is pointed at: two instances behind a round-robin proxy, with Kafka, Redis and an API."""

import itertools
import json
import re
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

SERVERS = str(Path(__file__).parents[1] / "servers")
# Generous, since it only matters to a test that fails.
PATIENCE_SECONDS = 90
TOKEN, READ_TOKEN = "opensesame", "peek"
CONFIG = """
name = "{name}"
source = {{ type = "kafka", brokers = "{brokers}", topic = "{name}" }}
redis = {{ url = "redis://127.0.0.1:{redis}" }}
admin = {{ listen = "127.0.0.1:0", token = "{token}", read_token = "{read_token}" }}
limits = {{ max_dead_letters = 1000000 }}
endpoints.prices = {{ url = "{api}", timeout = "1h", cost = "1.5" }}
rules.calls.price = {{ endpoint = "prices", path = "/v1", body = "record.item" }}
rules.writes = [{{ key = "price:{{{{key}}}}", value = "calls.price" }}]
"""

# From an instance's name and a request's body, to a status and a body.
Answer = Callable[[str, str], tuple[int, str]]


def echo(_: str, item: str) -> tuple[int, str]:
    return 200, item


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.1)


def forward(port: int, method: str, path: str, headers: dict[str, str], body: bytes) -> tuple[int, Any, bytes]:
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        return reply.status, reply.getheaders(), reply.read()
    finally:
        connection.close()


class Handler(BaseHTTPRequestHandler):
    """Answers any method by its server's `respond`."""

    def serve(self) -> None:
        status, headers, body = self.server.respond(self, self.rfile.read(int(self.headers["Content-Length"] or 0)))
        # The client may have given up.
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in {**dict(headers), "content-length": len(body), "connection": "close"}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, respond: Callable[[Handler, bytes], tuple[int, Any, bytes]]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_port}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Instance:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        wait_until("the admin API listens", lambda: "dashboard on" in log.read_text())
        self.port = int(re.search(r"dashboard on http://127.0.0.1:(\d+)", log.read_text())[1])


class Rig:
    def __init__(self, binary: str, folder: Path, stack: ExitStack) -> None:
        self.binary, self.folder, self.stack = binary, folder, stack
        kafka_port, controller_port, self.redis_port = subprocess.check_output(
            [SERVERS, "ports", "3"], text=True
        ).split()
        self.brokers = f"127.0.0.1:{kafka_port}"
        self.kafka = self.spawn("kafka", SERVERS, "kafka", str(folder / "kafka"), kafka_port, controller_port)
        self.start_redis()
        subprocess.check_call([SERVERS, "wait-kafka", str(self.kafka.pid), kafka_port])
        self.producer = Producer({"bootstrap.servers": self.brokers, "log_level": 0})

        self.answer: Answer = echo
        self.calls: list[str] = []
        self.api = Server(self.call)
        self.instances: list[Instance] = []
        self.turns = itertools.count()
        # Which requests the proxy fails, by method.
        self.failing: set[str] = set()
        self.url = Server(self.proxy).url

    def spawn(self, name: str, *command: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("w") as log:
            process = self.stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder))
        self.stack.callback(process.kill)
        return process

    def start_redis(self) -> None:
        self.redis = self.spawn("redis", "redis-server", "--bind", "127.0.0.1", "--port", self.redis_port, "--save", "")

    def redis_cli(self, *words: str) -> str:
        return subprocess.check_output(["redis-cli", "-p", self.redis_port, *words], text=True).strip()

    def start_pipeline(self, name: str, partitions: int, instances: str) -> None:
        """Starts one instance for each letter of `instances`, in place of those that there are."""
        for instance in self.instances:
            instance.process.kill()
        admin = AdminClient({"bootstrap.servers": self.brokers})
        admin.create_topics([NewTopic(name, partitions)])[name].result(PATIENCE_SECONDS)
        self.name = name
        self.instances = [self.start_instance(letter) for letter in instances]

    def start_instance(self, letter: str) -> Instance:
        servers = {"brokers": self.brokers, "redis": self.redis_port, "api": self.api.url + letter}
        config = self.folder / f"{letter}.toml"
        config.write_text(CONFIG.format(name=self.name, token=TOKEN, read_token=READ_TOKEN, **servers))
        return Instance(self.spawn(letter, self.binary, "run", str(config)), self.folder / f"{letter}.log")

    def call(self, request: Handler, body: bytes) -> tuple[int, Any, bytes]:
        self.calls.append(request.path)
        status, text = self.answer(request.path.split("/")[1], body.decode())
        return status, {}, text.encode()

    def proxy(self, request: Handler, body: bytes) -> tuple[int, Any, bytes]:
        if request.command not in self.failing:
            instance = self.instances[next(self.turns) % len(self.instances)]
            with suppress(OSError, HTTPException):
                return forward(instance.port, request.command, request.path, dict(request.headers), body)
        return 502, {"content-type": "text/html"}, b"<html>Bad Gateway</html>"

    def ask(self, method: str, path: str, body: str = "") -> dict[str, Any]:
        """As another operator would, past the proxy."""
        headers = {"Authorization": f"Bearer {TOKEN}"}
        return json.loads(forward(self.instances[0].port, method, path, headers, body.encode())[2])

    def send(self, items: dict[str, str]) -> None:
        self.send_raw([(key, json.dumps({"item": item}).encode()) for key, item in items.items()])

    def send_raw(self, records: list[tuple[str | None, bytes]]) -> None:
        for key, record in records:
            self.producer.produce(self.name, record, key)
        assert self.producer.flush(PATIENCE_SECONDS) == 0
