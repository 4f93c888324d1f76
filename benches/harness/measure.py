"""Timing a contender that works through a backlog, and one that has nothing to do."""

import time
from typing import NamedTuple

from harness.contender import Contender, Stage
from harness.processes import RunFailed, cpu_seconds
from harness.results import Figures

SAMPLE_SECONDS = 0.05
STALL_SECONDS = 60
#: Long enough for the checkpoint that covers the last record.
CHECKPOINT_SECONDS = 1.5
SETTLE_SECONDS = 3
IDLE_SECONDS = 4


class Sample(NamedTuple):
    seconds: float
    records: int
    cpu_seconds: float
    redis_cpu_seconds: float
    calls: int


def _sample(stage: Stage, contender: Contender, records: int) -> Sample:
    redis_cpu_seconds, calls = cpu_seconds(stage.redis.servers), stage.api.stats()["calls"]
    return Sample(time.monotonic(), records, contender.cpu_seconds(), redis_cpu_seconds, calls)


def follow(stage: Stage, contender: Contender, records: int) -> list[Sample]:
    """Waits until that many records are finished. Takes a sample whenever the count has moved."""
    samples = [Sample(time.monotonic(), 0, 0, 0, 0)]
    while samples[-1].records < records:
        time.sleep(SAMPLE_SECONDS)
        exited = any(process.has_finished() for process in contender.processes)
        finished = contender.finished_records()
        if finished > samples[-1].records:
            samples.append(_sample(stage, contender, finished))
        elif exited or time.monotonic() - samples[-1].seconds > STALL_SECONDS:
            raise RunFailed(f"stopped at {finished:,} of {records:,} records; see {contender.processes[0].log}")
    rows = (",".join(map(str, row)) for row in [Sample._fields, *samples])
    (stage.directory / "samples.csv").write_text("\n".join(rows) + "\n")
    return samples


def _after_checkpoint(stage: Stage, contender: Contender, records: int) -> Sample:
    time.sleep(CHECKPOINT_SECONDS)
    return _sample(stage, contender, records)


def backlog(stage: Stage, contender: Contender) -> Figures:
    stream = stage.workload.stream
    samples = follow(stage, contender, stream.records)
    return _rates(samples, stream.warm_up, stream.records, _after_checkpoint(stage, contender, stream.records))


def wide(stage: Stage, contender: Contender) -> Figures:
    """Times each part of the topic: every key's first visit, the skewed draws, and the uniform ones."""
    topic, stream = stage.workload.topic, stage.workload.stream
    samples = follow(stage, contender, topic.records)
    settled = _after_checkpoint(stage, contender, topic.records)
    parts = {
        "first": _rates(samples, stream.keys // 4, stream.keys),
        "skewed": _rates(samples, stream.warm_up, stream.records),
        "uniform": _rates(samples, stream.records + topic.uniform_tail // 4, topic.records, settled),
    }
    return {f"{part}_{name}": value for part, figures in parts.items() for name, value in figures.items()}


def catch_up(stage: Stage, contender: Contender) -> Figures:
    """From the first call until every record is finished, so that no contender's start counts."""
    contender.processes[0].wait_until("a caller", lambda: stage.api.stats()["calls"] > 0)
    began = time.monotonic()
    return {"catch_up_seconds": follow(stage, contender, stage.workload.stream.records)[-1].seconds - began}


def _rates(samples: list[Sample], start: int, end: int, settled: Sample | None = None) -> Figures:
    """With `settled`, CPU time counts up to that sample."""
    # The last record may finish long after the last but one, so its sample counts only when there are too few others.
    timed = [sample for sample in samples if start <= sample.records < end]
    if len(timed) < 2:
        after = next(index for index, sample in enumerate(samples) if sample.records >= end)
        timed = samples[after - 1 : after + 1]
    first, last, paid = timed[0], timed[-1], settled or timed[-1]
    seconds, millions = last.seconds - first.seconds, (paid.records - first.records) / 1e6
    return {
        "records_per_second": (last.records - first.records) / seconds,
        "cpu_us": (paid.cpu_seconds - first.cpu_seconds) / millions,
        "redis_cpu_us": (paid.redis_cpu_seconds - first.redis_cpu_seconds) / millions,
        "calls_per_second": (last.calls - first.calls) / seconds,
        "timed_seconds": seconds,
    }


def idle(_stage: Stage, contender: Contender) -> Figures:
    process = contender.processes[0]
    process.wait_until("ready", contender.is_ready)
    ready_seconds = time.monotonic() - process.started
    time.sleep(SETTLE_SECONDS)
    before = contender.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    if process.has_finished():
        raise RunFailed(f"exited while idle; see {process.log}")
    return {"ready_seconds": ready_seconds, "idle_percent": (contender.cpu_seconds() - before) / IDLE_SECONDS * 100}
