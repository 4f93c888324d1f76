"""The rules that sluicebox runs, each with an independent statement of what they must leave in Redis."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

Table = dict[str, Any]


class Cell(NamedTuple):
    """A Redis string, or one field of a hash."""

    name: str
    field: str | None
    text: str


@dataclass(frozen=True)
class Job:
    rules: Table
    #: What a color with this value has in Redis, unless the value clears it.
    cells: Callable[[str, int], list[Cell]]

    def but(self, **rules: object) -> "Job":
        return replace(self, rules={**self.rules, **rules})


def answer(route: str, value: int) -> str:
    if route == "square":
        return str(value * value)
    return str(value > 1 and all(value % divisor for divisor in range(2, min(value, 256))))


def colors(*routes: str, name: str = "color:{{key}}", prefix: str = "", **call_options: object) -> Job:
    """The colors job: one call and one string for each route. Every change is called, as in the peers' plain jobs."""
    routes = routes or ("square", "is_prime")
    call = {"endpoint": "math", "body": "{'value': record.value}", **call_options}
    rules = {
        "watch": ["value"],
        "coalesce": False,
        "clear_when": "record.value == 4",
        "calls": {route: {"path": f"{prefix}/{route}", **call} for route in routes},
        "writes": [{"key": f"{name}:{route}", "value": f"calls.{route}"} for route in routes],
    }

    def cells(color: str, value: int) -> list[Cell]:
        return [Cell(f"{name.replace('{{key}}', color)}:{route}", None, answer(route, value)) for route in routes]

    return Job(rules, cells)


def batched(items: int, *routes: str) -> Job:
    batch = {"max_items": items, "wait": "10ms", "body": "{'input': items}", "split": "response.body.data"}
    return colors(*routes, prefix="/batch", batch=batch)


COLORS = colors()
#: With nothing said of it, these rules coalesce.
DEFAULT_COLORS = COLORS.but(coalesce=None)

#: The API answers 500 to the first of these values, and nothing to the second. The third needs an API that is down.
FAILING_VALUE, HANGING_VALUE, UNREACHABLE_VALUE = TROUBLED_VALUES = range(60_000, 60_003)
WITH_SECOND_API = DEFAULT_COLORS.but(
    coalesce=True,
    calls={
        **COLORS.rules["calls"],
        "second": {"endpoint": "down", "path": "/", "when": f"record.value == {UNREACHABLE_VALUE}"},
    },
)

_SQUARE = {"key": "color:{{key}}:square", "value": "calls.square.answer"}
#: The whole reply is the call's result, and so is kept in the key's state.
LARGE_REPLIES = colors("square", prefix="/large").but(writes=[_SQUARE])
EMBEDDINGS, PADDED_EMBEDDINGS = (
    colors(
        "square", prefix=prefix, result="{'answer': response.body.answer, 'vector': float32le(response.body.data)}"
    ).but(writes=[_SQUARE, {"key": "color:{{key}}:vector", "value": "calls.square.vector"}])
    for prefix in ("/embedding", "/padded")
)

CHUNKS = Job(
    {
        "calls": {
            "embed": {
                "endpoint": "math",
                "path": "/embedding/square",
                "for_each": "chunks(record.note, 1000)",
                "body": "{'value': record.value, 'text': item}",
                "result": "float32le(response.body.data)",
            }
        },
        "writes": [
            {"key": "color:{{key}}:value", "value": "record.value"},
            {"key": "color:{{key}}:id", "value": "record.id"},
            {"key": "color:{{key}}:vector:{{index}}", "for_each": "calls.embed", "value": "item"},
        ],
    },
    lambda color, value: [Cell(f"color:{color}:value", None, str(value))],
)

#: It writes nothing to Redis.
ROWS = Job({"output": "{'id': record.id, 'data': record.note}"}, lambda _color, _value: [])

HASH_WITH_TTL = Job(
    {
        **COLORS.rules,
        "writes": [
            {"key": "color:{{key}}", "fields": {"square": "calls.square", "is_prime": "calls.is_prime"}, "ttl": "1h"}
        ],
    },
    lambda color, value: [Cell(f"color:{color}", route, answer(route, value)) for route in ("square", "is_prime")],
)
