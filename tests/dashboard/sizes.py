"""How long the views take to open with 100,000 dead letters, a million pending keys and 500 partitions, and
what they cost while they stay open.

The letters and the index of pending keys are written straight into Redis. Only the keys on the first page of pending
keys have a state.
"""

import time
from pathlib import Path

from operator_at_page import Operator
from playwright.sync_api import expect
from rig import TOKEN, Rig, wait_until

LETTERS, PENDING, PARTITIONS = 100_000, 1_000_000, 500
PER_SCRIPT = 10_000
WATCHED_SECONDS = 6

COPY_LETTER = """
local fields = redis.call('XRANGE', KEYS[1], '-', '+', 'COUNT', 1)[1][2]
for n = ARGV[1], ARGV[2] do
  fields[2], fields[4] = 'key-' .. n, 'call price: 422 no ' .. (n % 3 == 0 and 'user ' .. n or 'price')
  redis.call('XADD', KEYS[1], '*', unpack(fields))
end
"""
ADD_PENDING = """
for n = ARGV[1], ARGV[2] do
  local partition, key = n % ARGV[3], '|key-' .. n
  redis.call('ZADD', KEYS[1], 0, 'due:' .. partition .. ':retry:price|9000000000000' .. key,
    0, 'since:' .. partition .. '|' .. ARGV[4] .. key, 0, 'size|9999999999000' .. key)
end
"""


def fill(rig: Rig) -> None:
    rig.start_pipeline("large", PARTITIONS, "a")
    rig.answer = lambda *_: (503, "down")
    rig.send_raw([("broken", b"not json")])
    for number in range(60):
        rig.producer.produce(rig.name, b'{"item":"tea"}', f"real-{number}", partition=0)
    rig.producer.flush()
    wait_until("the real keys are pending", lambda: rig.ask("GET", "/status")["pending"]["keys"] == 60)
    wait_until("there is a letter", lambda: rig.ask("GET", "/status")["dead_letters"])
    rig.ask("PUT", "/control", '{"state": "PAUSED"}')
    dead, now_ms = f"sluicebox:{rig.name}:dead", str(int(time.time() * 1000))
    for script, name, count in (
        (COPY_LETTER, dead, LETTERS),
        (ADD_PENDING, f"sluicebox:{rig.name}:index:{{{dead}}}", PENDING),
    ):
        for first in range(0, count, PER_SCRIPT):
            error = rig.redis_cli(
                "EVAL", script, "1", name, str(first), str(first + PER_SCRIPT - 1), str(PARTITIONS), now_ms
            )
            assert not error, error
    wait_until("all are counted", lambda: rig.ask("GET", "/status")["pending"]["keys"] > PENDING)


def measure(user: Operator, rig: Rig) -> None:
    fill(rig)
    user.open("replay")
    user.sign_in(TOKEN)
    expect(user.card("Replay")).to_be_visible()
    for address, part, ready in (
        ("overview", "the tiles", user.tile("Requests today").filter(has_not_text="unknown")),
        ("instances", "the partitions", user.main.get_by_text("All 500 partitions")),
        ("keys?pending=", "the list", user.main.get_by_text("real-").first),
        ("key?key=real-1", "the pending record", user.card("Pending")),
        ("spend", "the days", user.card("By day").locator("table")),
        ("rules", "the editor", user.page.get_by_role("textbox", name="Rules")),
        ("letters", "the list", user.card("Letters").locator("table")),
        ("letters", "the first counts", user.card("Causes").locator("table")),
        ("letters", "all counts", user.card("Causes").get_by_role("link", name="66,666")),
        ("letters?cause=user&page=1000", "a search", user.main.get_by_text("Page 1,000 of")),
    ):
        began = time.monotonic()
        user.open(address)
        ready.wait_for()
        print(f"{address}, {part}: {time.monotonic() - began:.2f} s", flush=True)
    for address in ("overview", "instances", "keys?pending=", "letters"):
        user.open(address)
        print(f"{address}, open: {percent_of_a_core(user, rig):.1f}% of a core", flush=True)
    user.page.goto("about:blank")
    print(f"no page open: {percent_of_a_core(user, rig):.1f}% of a core")


def percent_of_a_core(user: Operator, rig: Rig) -> float:
    """What sluicebox and Redis use together, once the view has loaded."""

    def cpu_seconds() -> float:
        processes = (rig.redis, rig.instances[0].process)
        threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    user.page.wait_for_timeout(1000)
    before = cpu_seconds()
    user.page.wait_for_timeout(WATCHED_SECONDS * 1000)
    return 100 * (cpu_seconds() - before) / WATCHED_SECONDS
