"""One run: one contender on one workload, with a Redis and an API of its own."""

import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from harness import (
    changes,
    chunks,
    control,
    flink,
    floors,
    freshness,
    measure,
    restarts,
    rows,
    services,
    sluicebox,
    tools,
)
from harness.contender import Contender, Stage
from harness.kafka import Kafka
from harness.results import Figures
from harness.streams import Generator
from harness.verify import wrong_keys
from harness.workloads import COALESCING_FLINK, FLINKS, Workload

FLOORS = {"kcat": floors.kcat, "wrk": floors.wrk, "awc": floors.awc, "parse": floors.parse}
CONTENDERS = ("sluicebox", "baseline", *FLINKS, COALESCING_FLINK, "pyflink", *FLOORS, "relay", "pull")


def install(contenders: set[str]) -> None:
    """Everything slow happens here, before anything is timed."""
    tools.run(tools.SERVERS, "install")
    tools.api()
    if contenders & {*FLINKS, COALESCING_FLINK, "pyflink"}:
        tools.flink_classpath()
    if "pyflink" in contenders:
        tools.pyflink_python()
    for floor in contenders & {"awc", "pull"}:
        tools.floor(floor)
    for floor in contenders & {"kcat", "wrk"}:
        tools.program(floor)


def run(workload: Workload, contender: str, kafka: Kafka, directory: Path, binary: Path | None) -> Figures:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    kafka.drop_scratch_topics()
    if contender == "pyflink" and workload.pyflink_stream:
        workload = replace(workload, stream=workload.pyflink_stream)
    if contender == "baseline":
        workload = replace(workload, job=workload.job.but(coalesce=None))

    name, generator = f"bench-{time.time_ns() // 1_000_000}", Generator(workload.stream)
    latest: Sequence[int]
    if workload.kind in ("backlog", "wide", "swap", "catch-up", "pending"):
        topic, latest = workload.topic.name, kafka.provide(workload.topic)
    else:
        topic, latest = f"{name}-in", generator.latest
        if workload.kind != "rows":
            kafka.create(topic, workload.stream.partitions)
            kafka.produce(topic, workload.topic, generator)

    with services.redis(directory, cluster=workload.cluster) as redis, services.api(workload.api, directory) as api:
        stage = Stage(workload, name, directory, kafka, topic, redis, api)
        if contender in FLOORS:
            return FLOORS[contender](stage)
        if workload.kind == "rows":
            return rows.run(stage, contender, binary)
        if workload.kind == "pending":
            return restarts.pending(stage, binary)
        if workload.kind == "backfill":
            return restarts.backfill(stage, binary, generator) | {"wrong": wrong_keys(stage, latest)}
        if workload.kind == "large-states":
            return restarts.large_states(stage, binary, generator) | {
                "wrong": wrong_keys(stage, latest),
                **_calls(stage),
            }
        with _start(contender, stage, binary) as running:
            if workload.kind == "idle":
                return {**measure.idle(stage, running), "peak_mib": running.peak_mib()}
            figures = _measure(stage, running, generator) | running.figures()
            if contender == "relay":
                return figures
            return {**figures, "peak_mib": running.peak_mib(), "wrong": wrong_keys(stage, latest), **_calls(stage)}


def _start(contender: str, stage: Stage, binary: Path | None) -> AbstractContextManager[Contender]:
    if contender in ("sluicebox", "baseline"):
        return sluicebox.start(stage, binary)
    if contender == "relay":
        return floors.relay(stage)
    if contender == "pyflink":
        return flink.start_python(stage)
    return flink.start_java(stage, contender.removeprefix("flink-"))


def _measure(stage: Stage, running: Contender, generator: Generator) -> Figures:
    match stage.workload.kind, running:
        case "freshness", _:
            return freshness.measure(stage, running, generator)
        case "changes", _:
            return changes.measure(stage, running, generator)
        case "chunks", _:
            return chunks.measure(stage, running)
        case "catch-up", _:
            return measure.catch_up(stage, running)
        case "wide", _:
            return measure.wide(stage, running)
        case "gate", sluicebox.Sluicebox() as ours:
            return control.gate(stage, ours, generator)
        case "swap", sluicebox.Sluicebox() as ours:
            return control.swap(stage, ours)
        case _:
            return measure.backlog(stage, running)


def _calls(stage: Stage) -> Figures:
    stats = stage.api.stats()
    return {
        "calls": stats["calls"],
        "refused_percent": 100 * stats["refused"] / max(1, stats["calls"] + stats["refused"]),
        "peak_in_flight": stats["peak_in_flight"],
        "busiest_second": max(stats["per_second"], default=0),
    }
