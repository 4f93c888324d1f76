"""Checks what a run left in Redis."""

import time
from collections.abc import Sequence

import redis

from harness.contender import Stage
from harness.jobs import TROUBLED_VALUES
from harness.streams import CLEARING_VALUE, color

MAX_KEYS_CHECKED = 100_000


def wrong_keys(stage: Stage, latest: Sequence[int]) -> int:
    """Counts the keys whose values are not those of their last record. A very wide stream is sampled evenly."""
    connect = redis.RedisCluster if stage.workload.cluster else redis.Redis
    client = connect(host="127.0.0.1", port=stage.redis.port, decode_responses=True)
    try:
        suspects = _wrong_among(range(0, len(latest), max(1, len(latest) // MAX_KEYS_CHECKED)), client, stage, latest)
        if suspects:
            # A last write may still have been on its way.
            time.sleep(1.5)
            suspects = _wrong_among(suspects, client, stage, latest)
        return len(suspects)
    finally:
        client.close()


def _wrong_among(
    keys: Sequence[int], client: redis.Redis | redis.RedisCluster, stage: Stage, latest: Sequence[int]
) -> list[int]:
    pipeline = client.pipeline(transaction=False)
    expected = []
    for key in keys:
        for cell in stage.workload.job.cells(color(key), latest[key]):
            if cell.field is None:
                pipeline.get(cell.name)
            else:
                pipeline.hget(cell.name, cell.field)
            expected.append((key, None if latest[key] in (CLEARING_VALUE, *TROUBLED_VALUES) else cell.text))
    return sorted({key for (key, text), found in zip(expected, pipeline.execute(), strict=True) if found != text})
