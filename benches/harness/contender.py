"""What a measurement needs from a contender, and what a contender is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from harness.kafka import Kafka
from harness.processes import Process, cpu_seconds
from harness.services import Api, Redis
from harness.workloads import Workload


@dataclass(frozen=True)
class Stage:
    """The surroundings of one run."""

    workload: Workload
    #: Unique to the run, so that no consumer group remembers an earlier one.
    name: str
    directory: Path
    kafka: Kafka
    topic: str
    redis: Redis
    api: Api


class Contender(ABC):
    """A running pipeline."""

    def __init__(self, processes: list[Process]) -> None:
        self.processes = processes

    @abstractmethod
    def is_ready(self) -> bool: ...

    @abstractmethod
    def finished_records(self) -> int: ...

    def figures(self) -> dict[str, float]:
        """Whatever only this contender can report."""
        return {}

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.processes)

    def peak_mib(self) -> float:
        return sum(process.peak_bytes for process in self.processes) / 2**20
