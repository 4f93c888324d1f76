"""Runs sluicebox, its peers and the floors in turn, on the same Kafka topic, Redis and API."""

import argparse
import fcntl
import os
import resource
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from harness import chart, kafka, report, runner, tools
from harness.processes import RunFailed
from harness.results import Results, Run, number
from harness.workloads import GROUPS, WORKLOADS, Workload


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(
        f"{group}:\n" + "\n".join(f"  {workload.name:18}{workload.about}" for workload in workloads)
        for group, workloads in GROUPS.items()
        if group != "all"
    )
    parser = argparse.ArgumentParser(
        "benches/run", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    usual = [name for name in runner.CONTENDERS if name != "pyflink"]
    parser.add_argument("workloads", nargs="*", default=["main"], help="workloads, groups or `all` (default: main)")
    parser.add_argument("-c", "--contenders", default=",".join(usual), help="default: %(default)s; also pyflink")
    parser.add_argument("-r", "--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--sluicebox", type=Path, metavar="BINARY", help="default: build target/release/sluicebox")
    parser.add_argument("--baseline", type=Path, metavar="BINARY", help="an older build, to run as `baseline`")
    parser.add_argument("--flink-parallelism", type=int, metavar="N", help="default: the workload's own")
    parser.add_argument("--longer", type=int, default=1, metavar="N", help="N times the records and the warm-up")
    parser.add_argument("--out", type=Path, default=tools.CACHE, help="for results and logs (default: target/bench)")
    arguments = parser.parse_args()
    arguments.contenders = arguments.contenders.split(",")
    for name in arguments.workloads:
        if name not in GROUPS and name not in WORKLOADS:
            parser.error(f"no workload is named {name}; --help lists them")
    for name in arguments.contenders:
        if name not in runner.CONTENDERS:
            parser.error(f"no contender is named {name}; there are {', '.join(runner.CONTENDERS)}")
    for binary in (arguments.sluicebox, arguments.baseline):
        if binary and not binary.is_file():
            parser.error(f"{binary} is not a file")
    if not arguments.baseline:
        arguments.contenders = [name for name in arguments.contenders if name != "baseline"]
    if min(arguments.rounds, arguments.longer) < 1:
        parser.error("--rounds and --longer must be at least 1")
    return arguments


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    named = {each.name: each for name in arguments.workloads for each in GROUPS.get(name) or [WORKLOADS[name]]}
    return [
        replace(
            each,
            contenders=tuple(name for name in each.contenders if name in arguments.contenders),
            flink_parallelism=arguments.flink_parallelism or each.flink_parallelism,
            stream=replace(
                each.stream,
                records=each.stream.records * arguments.longer,
                warm_up=each.stream.warm_up * arguments.longer,
            ),
        )
        for each in named.values()
    ]


def schedule(workloads: list[Workload], rounds: int) -> list[tuple[int, Workload, str]]:
    """Each round starts with another contender, so that none always follows the same one."""
    return [
        (round_ + 1, workload, workload.contenders[(round_ + turn) % len(workload.contenders)])
        for round_ in range(rounds)
        for workload in workloads
        for turn in range(len(workload.contenders))
    ]


def save(results: Results, out: Path) -> None:
    (out / "results.md").write_text(report.as_markdown(results))
    (out / "results.json").write_text(report.as_json(results))
    (out / "results.svg").write_text(chart.as_svg(results))


def main() -> int:
    arguments = parse_arguments()
    plan = schedule(chosen_workloads(arguments), arguments.rounds)
    if not plan:
        sys.exit("none of these contenders runs any of these workloads")
    out = arguments.out.resolve()
    for directory in (tools.CACHE, out / "logs"):
        directory.mkdir(parents=True, exist_ok=True)
    lock = (tools.CACHE / "lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("another benchmark is running in this checkout")

    # The children are in sessions of their own: only unwinding stops them.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda signal_number, _frame: sys.exit(128 + signal_number))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    contenders = {contender for _, _, contender in plan}
    runner.install(contenders)
    binaries = {"baseline": arguments.baseline and arguments.baseline.resolve()}
    if "sluicebox" in contenders:
        binaries["sluicebox"] = arguments.sluicebox.resolve() if arguments.sluicebox else tools.sluicebox()

    results = Results()
    with kafka.broker(out / "logs") as broker:
        for round_, workload, contender in plan:
            run, began = Run(workload.name, contender, round_), time.monotonic()
            directory = out / "logs" / f"{workload.name}-{contender}-{round_}"
            try:
                figures = runner.run(workload, contender, broker, directory, binaries.get(contender))
                run = replace(run, figures=figures | {"load": os.getloadavg()[0]})
            except RunFailed as failure:
                run = replace(run, failure=str(failure))
            results.runs.append(run)
            save(results, out)
            outcome = run.failure or " ".join(f"{name}={number(value)}" for name, value in run.figures.items())
            print(f"{directory.name} ({time.monotonic() - began:.0f} s): {outcome}", file=sys.stderr)
    print(report.as_markdown(results))
    print(f"Written to {out}: results.md, results.json, results.svg", file=sys.stderr)
    return 1 if any(run.failure for run in results.runs) else 0


if __name__ == "__main__":
    sys.exit(main())
