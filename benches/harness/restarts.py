"""The workloads in which sluicebox is stopped and started again: large states, pending keys and a backfill."""

import time
from array import array
from collections.abc import Callable
from pathlib import Path

from harness import sluicebox
from harness.changes import time_changes
from harness.contender import Stage
from harness.jobs import colors
from harness.measure import STALL_SECONDS, follow
from harness.processes import RunFailed
from harness.results import Figures, percentile
from harness.streams import Generator, color

LIVE_KEYS = 1000


def large_states(stage: Stage, binary: Path | None, generator: Generator) -> Figures:
    """A cold start, then a restart after which every key has an unchanged record, and so is loaded."""
    stream = stage.workload.stream
    with sluicebox.start(stage, binary) as running:
        follow(stage, running, stream.records)
        running.stop()
        cold_mib = running.peak_mib()
    producer = stage.kafka.producer(linger_ms=100)
    for key in range(stream.keys):
        producer.produce(stage.topic, generator.record(key, key, change=False), color(key), key % stream.partitions)
    producer.flush()
    with sluicebox.start(stage, binary) as running:
        follow(stage, running, stream.keys)
        return {"peak_mib": cold_mib, "restart_peak_mib": running.peak_mib()}


def pending(stage: Stage, binary: Path | None) -> Figures:
    """Every call fails, so every key becomes pending."""
    stream = stage.workload.stream
    admin_ms: list[float] = []
    with sluicebox.start(stage, binary) as running:
        running.processes[0].wait_until("ready", running.is_ready)

        def pending_keys() -> int:
            asked = time.monotonic()
            keys = int(running.status(0)["pending"]["keys"])
            admin_ms.append((time.monotonic() - asked) * 1000)
            return keys

        seconds = _count_up(pending_keys, stream.keys)
        pending_mib = running.status(0)["pending"]["bytes"] / 2**20
        running.stop()
        peak_mib = running.peak_mib()
    with sluicebox.start(stage, binary) as running:
        running.processes[0].wait_until("ready", running.is_ready)
        ready_seconds = time.monotonic() - running.processes[0].started
        _count_up(pending_keys, stream.keys)
        running.stop()
    return {
        "records_per_second": stream.records / seconds,
        "pending_mib": pending_mib,
        "admin_p99_ms": percentile(admin_ms, 99),
        "ready_seconds": ready_seconds,
        "peak_mib": peak_mib,
        "restart_peak_mib": running.peak_mib(),
    }


def backfill(stage: Stage, binary: Path | None, generator: Generator) -> Figures:
    """The rules gain a call, which a backfill makes for every key. The process is killed when half are done.

    Live changes are timed before the backfill and during it. They share its endpoint, but do not need the new call.
    """
    stream, rules = stage.workload.stream, stage.workload.job.rules
    added = colors("is_prime", when=f"record.value < {stream.values.stop}").rules
    generator.latest[:LIVE_KEYS] = array("H", [stream.values.stop] * LIVE_KEYS)
    keys = stream.keys - LIVE_KEYS

    def calls() -> int:
        return int(stage.api.stats()["prime_calls"])

    with sluicebox.start(stage, binary) as running:
        follow(stage, running, stream.records)
        running.set_rules(
            0, rules | {"calls": rules["calls"] | added["calls"], "writes": rules["writes"] + added["writes"]}
        )
        calm = time_changes(stage, running, generator, LIVE_KEYS)
        running.backfill("POST")
        _count_up(calls, 1)
        began = time.monotonic()
        live = time_changes(stage, running, generator, LIVE_KEYS)
        _count_up(calls, keys // 2)
        pace = calls() / (time.monotonic() - began)
        running.cpu_seconds()
        peak_mib = running.peak_mib()
    with sluicebox.start(stage, binary) as running:
        _count_up(calls, keys)
        running.processes[0].wait_until("done", lambda: running.backfill("GET")["state"] == "done", every=0.2)
        running.stop()
    return live | {
        "calm_p99_ms": calm["p99_ms"],
        "calls_per_second": pace,
        "repeated_calls": calls() - keys,
        "peak_mib": peak_mib,
        "restart_peak_mib": running.peak_mib(),
    }


def _count_up(count: Callable[[], int], goal: int) -> float:
    """Waits for a count to reach its goal, and returns the seconds that this took."""
    began = moved = time.monotonic()
    reached = 0
    while reached < goal:
        time.sleep(0.05)
        if (now := count()) > reached:
            reached, moved = now, time.monotonic()
        elif time.monotonic() - moved > STALL_SECONDS:
            raise RunFailed(f"stopped at {reached:,} of {goal:,}")
    return time.monotonic() - began
