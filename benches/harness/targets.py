"""The project's performance targets, each computed from the medians."""

import math
import operator
from collections.abc import Iterator
from typing import Literal, NamedTuple

from harness.results import Results
from harness.workloads import COALESCING_FLINK, FLINKS, FORMATS, WORKLOADS

COMPARISONS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt, "=": operator.eq}
MB_PER_MIB = 1.048576


class Target(NamedTuple):
    workload: str
    what: str
    value: float
    comparison: Literal["≥", ">", "≤", "<", "="]
    bound: float

    @property
    def met(self) -> bool:
        return bool(COMPARISONS[self.comparison](self.value, self.bound))


def targets(results: Results) -> list[Target]:
    """Those for which every figure was measured."""
    return [target for target in _all_targets(results) if not math.isnan(target.value)]


def _all_targets(results: Results) -> Iterator[Target]:
    def ours(workload: str, figure: str = "cpu_us") -> float:
        return results.median(workload, "sluicebox", figure)

    def worst(workload: str, figure: str) -> float:
        return max(results.values(workload, "sluicebox", figure), default=math.nan)

    def flink(workload: str, figure: str = "cpu_us") -> float:
        """Flink's better mode."""
        medians = (results.median(workload, mode, figure) for mode in FLINKS)
        best = max if figure.endswith("records_per_second") else min
        return best((median for median in medians if not math.isnan(median)), default=math.nan)

    def percent_of_capacity(name: str) -> float:
        workload = WORKLOADS[name]
        at_once = workload.api.capacity or workload.in_flight
        return 100 * ours(name, "calls_per_second") / (at_once * 1000 / workload.api.delay_ms)

    efficiency = "records per CPU-second, × Flink's"
    yield Target("steady", efficiency, flink("steady") / ours("steady"), "≥", 2)
    yield Target("steady", "the same, against the minimum standard", flink("steady") / ours("steady"), "≥", 1.5)
    share, kcat = WORKLOADS["steady"].stream.change, results.median("steady", "kcat", "cpu_us")
    unchanged = (ours("steady") - share * ours("churn")) / (1 - share)
    if math.isnan(unchanged):
        yield Target("steady", "CPU of a record, changes included, × kcat's", ours("steady") / kcat, "≤", 3)
    yield Target("steady", "CPU of an unchanged record, × kcat's", unchanged / kcat, "≤", 3)
    yield Target("steady", "the same, against the minimum standard", unchanged / kcat, "≤", 6)

    for name in ("churn", "slow"):
        yield Target(name, efficiency, flink(name) / ours(name), "≥", 1.15)
    baseline = results.median("churn", "baseline", "cpu_us")
    yield Target("churn", "records per CPU-second, × the baseline's", baseline / ours("churn"), "≥", 1)
    yield Target("http2", "CPU of a record, × that on HTTP/1.1", ours("http2") / ours("https"), "≤", 0.75)
    call = ours("churn") / len(WORKLOADS["churn"].job.rules["calls"]) / results.median("churn", "wrk", "cpu_us")
    yield Target("churn", "CPU of a call, × wrk's", call, "≤", 1.8)
    yield Target("churn", "the same, against the minimum standard", call, "≤", 2.5)
    for name in ("steady", "churn"):
        yield Target(name, "peak memory, MB", ours(name, "peak_mib") * MB_PER_MIB, "<", 150)

    yield Target("slow", "% of what the in-flight limit allows", percent_of_capacity("slow"), "≥", 90)
    lead = ours("slow", "records_per_second") / flink("slow", "records_per_second")
    yield Target("slow", "records/s, × Flink's", lead, "≥", 1)
    yield Target("freshness", "p99, × Flink's", ours("freshness", "p99_ms") / flink("freshness", "p99_ms"), "≤", 0.5)

    for name in ("steady", "churn", "slow", "freshness"):
        yield Target(name, "peak memory, × Flink's", ours(name, "peak_mib") / flink(name, "peak_mib"), "≤", 0.2)
        pyflink = results.median(name, "pyflink", "cpu_us")
        yield Target(name, "records per CPU-second, × PyFlink's", pyflink / ours(name), "≥", 100)

    yield Target("idle", "% of a core", ours("idle", "idle_percent"), "<", 1)
    yield Target("idle", "seconds until ready", ours("idle", "ready_seconds"), "≤", 0.5)

    for name, most in (("wide-1m", 200), ("wide-10m", 256)):
        yield Target(name, "peak memory, MB", ours(name, "peak_mib") * MB_PER_MIB, "<", most)
    for spread in ("uniform", "skewed"):
        own, redis, rate = (f"{spread}_{figure}" for figure in ("cpu_us", "redis_cpu_us", "records_per_second"))
        yield Target("wide-1m", f"{spread}: {efficiency}", flink("wide-1m", own) / ours("wide-1m", own), "≥", 2)
        both = (flink("wide-1m", own) + flink("wide-1m", redis)) / (ours("wide-1m", own) + ours("wide-1m", redis))
        yield Target("wide-1m", f"{spread}: the same with Redis's CPU", both, ">", 1)
        lead = ours("wide-1m", rate) / flink("wide-1m", rate)
        yield Target("wide-1m", f"{spread}: records/s, × Flink's", lead, ">", 1)

    sooner = flink("catch-up", "catch_up_seconds") / ours("catch-up", "catch_up_seconds")
    yield Target("catch-up", "how many times sooner than plain Flink", sooner, "≥", 30)
    for figure, what in (("catch_up_seconds", "time"), ("calls", "calls")):
        by_hand = results.median("catch-up", COALESCING_FLINK, figure)
        yield Target("catch-up", f"{what}, × coalescing Flink's", ours("catch-up", figure) / by_hand, "≤", 1)
    catch_up = WORKLOADS["catch-up"]
    rounds = worst("catch-up", "calls") / len(catch_up.job.rules["calls"]) / catch_up.stream.keys
    yield Target("catch-up", "rounds of calls for each key", rounds, "≤", 3)
    for name in ("hot-keys", "hot-keys-light"):
        right = (mode for mode in (*FLINKS, COALESCING_FLINK) if set(results.values(name, mode, "wrong")) == {0})
        best = min((results.median(name, mode, "p99_ms") for mode in right), default=math.nan)
        yield Target(name, "p99, × that of the best Flink with no wrong key", ours(name, "p99_ms") / best, "≤", 0.5)
    for name, healthy in (("troubled", "healthy"), ("troubled-sink", "healthy-sink")):
        yield Target(name, "p99, × a healthy run's", ours(name, "p99_ms") / ours(healthy, "p99_ms"), "≤", 2)
    yield Target("backfill", "% of what the in-flight limit allows", percent_of_capacity("backfill"), "≥", 80)
    slowed = ours("backfill", "p99_ms") / ours("backfill", "calm_p99_ms")
    yield Target("backfill", "p99 of live changes, × that before it", slowed, "≤", 2)
    parse = results.median("embeddings", "parse", "cpu_us")
    vector = ours("embeddings") - ours("embeddings-base")
    yield Target("embeddings", "CPU that the vector adds to a record, × parsing its reply", vector / parse, "≤", 1)
    yield Target("chunks", "vectors rewritten", worst("chunks", "rewritten_vectors"), "=", 0)
    yield Target("pending", "seconds until ready after a restart", ours("pending", "ready_seconds"), "≤", 1)
    for figure, when in (("peak_mib", "at a cold start"), ("restart_peak_mib", "after a restart")):
        yield Target("large-replies", f"peak memory {when}, MB", worst("large-replies", figure) * MB_PER_MIB, "<", 400)

    for name in ("steady", "churn"):
        gain = ours(f"{name}-base", "records_per_second") / ours(f"{name}-one-core", "records_per_second")
        yield Target(f"{name}-base", "records/s on all cores, × on one", gain, ">", 1)

    yield Target("overlap", "% of what the in-flight limit allows", percent_of_capacity("overlap"), "≥", 90)
    yield Target("batch", "records per CPU-second, × churn's", ours("churn-base") / ours("batch"), "≥", 5)
    yield Target("cache", "calls", worst("cache", "calls"), "=", len(WORKLOADS["cache"].stream.values))
    yield Target("rate-limit", "calls in the busiest second", worst("rate-limit", "busiest_second"), "≤", 1100)
    yield Target("rate-limit", "calls/s", ours("rate-limit", "calls_per_second"), "≥", 950)
    yield Target("overload", "% of the API's capacity", percent_of_capacity("overload"), "≥", 90)
    yield Target("overload", "% of calls refused", ours("overload", "refused_percent"), "<", 2)

    yield Target("gate", "p99 from PAUSED to its effect, ms", ours("gate", "close_p99_ms"), "<", 50)
    yield Target("gate", "p99 from ENABLED to its effect, ms", ours("gate", "open_p99_ms"), "<", 50)
    yield Target("swap", "longest pause, ms", worst("swap", "pause_ms"), "≤", 50)
    yield Target("swap", "longest time until in force on both, ms", worst("swap", "in_force_ms"), "≤", 1000)
    pull = results.median("rows", "pull", "cpu_us")
    yield Target("rows", "CPU of a record, × a bare pull's", ours("rows") / pull, "≤", 2)
    for other in FORMATS[1:]:
        yield Target(other.name, "CPU of a record, × that as JSON", ours(other.name) / ours("json"), "≤", 3)

    for figure, what in (("wrong", "wrong final keys or rows"), ("dead", "dead records")):
        counts = [count for name in results.workloads() for count in results.values(name, "sluicebox", figure)]
        yield Target("every run", what, sum(counts) if counts else math.nan, "=", 0)
