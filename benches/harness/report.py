"""The results as Markdown and as JSON."""

import json
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from harness.results import Results, number
from harness.targets import targets
from harness.workloads import WORKLOADS

COLUMNS = {
    "records_per_second": "records/s",
    "cpu_us": "CPU µs a record",
    "redis_cpu_us": "Redis's CPU µs",
    **{f"{part}_records_per_second": f"records/s, {part}" for part in ("first", "skewed", "uniform")},
    **{f"{part}_cpu_us": f"CPU µs, {part}" for part in ("first", "skewed", "uniform")},
    **{f"{part}_redis_cpu_us": f"Redis's CPU µs, {part}" for part in ("first", "skewed", "uniform")},
    "catch_up_seconds": "right after, s",
    "pending_mib": "MiB pending",
    "calls_per_second": "calls/s",
    "repeated_calls": "calls repeated",
    "rewritten_vectors": "vectors rewritten",
    "commands": "commands",
    "close_p50_ms": "PAUSED p50 ms",
    "close_p99_ms": "PAUSED p99 ms",
    "open_p50_ms": "ENABLED p50 ms",
    "open_p99_ms": "ENABLED p99 ms",
    "pause_ms": "longest pause, ms",
    "calm_pause_ms": "the same before the swaps",
    "in_force_ms": "in force on both, longest, ms",
    "p50_ms": "p50 ms",
    "p99_ms": "p99 ms",
    "calm_p99_ms": "the same before the backfill",
    "admin_p99_ms": "admin p99 ms",
    "ready_seconds": "ready after, s",
    "idle_percent": "% of a core",
    "peak_mib": "peak MiB",
    "restart_peak_mib": "peak MiB after a restart",
    "calls": "calls",
    "wrong": "wrong",
    "load": "load average",
}
LABELS = {
    "pyflink": "pyflink (a shorter stream)",
    "kcat": "kcat (reads only)",
    "wrk": "wrk (each is one call)",
    "awc": "awc (each is one call)",
    "parse": "parse (each is one reply)",
    "relay": "relay (makes no call)",
    "pull": "pull (reads only)",
}


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def as_json(results: Results) -> str:
    report = {
        "machine": machine(),
        "runs": [asdict(run) for run in results.runs],
        "targets": [{**target._asdict(), "met": target.met} for target in targets(results)],
    }
    return json.dumps(report, indent=2, ensure_ascii=False) + "\n"


def as_markdown(results: Results) -> str:
    rounds = max(run.round for run in results.runs)
    parts = [f"# Benchmark\n\nOn {machine()}. Rounds: {rounds}. Cells are medians, with the range in brackets."]
    for name in results.workloads():
        contenders = results.contenders(name)
        shown = [figure for figure in COLUMNS if any(results.values(name, each, figure) for each in contenders)]
        rows = (
            [LABELS.get(each, each), *(_cell(results.values(name, each, figure)) for figure in shown)]
            for each in contenders
        )
        about = WORKLOADS[name].about
        parts += [f"## {name}", f"{about[0].upper()}{about[1:]}.", _table(["", *map(COLUMNS.__getitem__, shown)], rows)]
    if measured := targets(results):
        rows = (
            [t.workload, t.what, number(t.value), f"{t.comparison} {number(t.bound)}", "met" if t.met else "**missed**"]
            for t in measured
        )
        parts += ["## Targets", _table(["workload", "figure for sluicebox", "measured", "target", "result"], rows)]
    if failed := [run for run in results.runs if run.failure]:
        lines = (f"- {run.workload}, {run.contender}, round {run.round}: {run.failure}" for run in failed)
        parts += ["## Failed runs", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _cell(values: Sequence[float]) -> str:
    if not values:
        return ""
    low, high = number(min(values)), number(max(values))
    return low if low == high else f"{number(statistics.median(values))} ({low} to {high})"


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
