"""Prints, as JSON, messages made by Confluent's own serializers and the registry's replies for their schemas.

Its argument is the registry's URL, or `mock://registry` for the one in memory that comes with the serializers.
"""

import datetime as dt
import json
import sys
import uuid
from collections.abc import Iterable
from decimal import Decimal
from urllib.parse import quote

from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    json_format,
    message_factory,
    struct_pb2,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)
from google.type import date_pb2

registry = SchemaRegistryClient.new_client({"url": sys.argv[1]})
IS_MOCK = sys.argv[1].startswith("mock://")
messages = {}
# A header holds a GUID, which the real registry of the tests does not give out.
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer} if IS_MOCK else {}
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


def add(name: str, value: tuple, key: tuple | None = None) -> None:
    """`value` and `key` are each a serializer and its input."""
    headers = []
    parts = {}
    for field, part in ((MessageField.KEY, key), (MessageField.VALUE, value)):
        if part:
            parts[field.value] = list(part[0](part[1], SerializationContext(name, field, headers)))
    messages[name] = {**parts, "headers": [(header, list(data)) for header, data in headers]}


def record(name: str, /, **fields: object) -> dict:
    return {"type": "record", "name": name, "fields": [{"name": n, "type": t} for n, t in fields.items()]}


def logical(base: str, name: str, /, **more: object) -> dict:
    return {"type": base, "logicalType": name, **more}


def avro_serializer(schema: dict, references: Iterable[SchemaReference] = (), **conf: object) -> AvroSerializer:
    return AvroSerializer(registry, Schema(json.dumps(schema), "AVRO", list(references)), conf=BY_TOPIC | conf)


def avro() -> None:
    registry.register_schema("common/address", Schema(json.dumps(record("common.Address", city="string")), "AVRO"))
    schema = record(
        "shop.Order",
        id="long",
        name="string",
        paid="boolean",
        ratio="float",
        nan="double",
        note=["null", "string"],
        price=logical("bytes", "decimal", precision=30, scale=4),
        fee=logical("fixed", "decimal", name="Fee", size=4, precision=8, scale=2),
        tip="Fee",
        at=logical("long", "timestamp-micros"),
        day=logical("int", "date"),
        time=logical("int", "time-millis"),
        uid=logical("string", "uuid"),
        blob="bytes",
        status={"type": "enum", "name": "Status", "symbols": ["NEW", "SENT"]},
        tags={"type": "array", "items": "int"},
        attributes={"type": "map", "values": ["null", "Status"]},
        address="common.Address",
        next=["null", record("Link", next=["null", "Link"])],
    )
    order = {
        "id": 9007199254740993,
        "name": 'é "quoted"\n',
        "paid": False,
        "ratio": 0.1,
        "nan": float("nan"),
        "note": None,
        "price": Decimal("-12345678901234567890.1200"),
        "fee": Decimal("-0.05"),
        "tip": Decimal("1.00"),
        "at": dt.datetime(1969, 12, 31, 23, 59, 59, 999999, dt.timezone.utc),
        "day": dt.date(2024, 2, 29),
        "time": dt.time(1, 2, 3, 4000),
        "uid": uuid.UUID(int=1),
        "blob": b"\x00\xff",
        "status": "SENT",
        "tags": [0, -1],
        "attributes": {"a": "NEW", "b": None},
        "address": {"city": "Oslo"},
        "next": {"next": {"next": None}},
    }
    references = [SchemaReference("common.Address", "common/address", 1)]
    add("avro", (avro_serializer(schema, references), order), (avro_serializer({"type": "string"}), "red"))
    binary = (avro_serializer({"type": "bytes"}), b"\x00\xff")
    add("avro-header", (avro_serializer(schema, references, **IN_HEADER), order), binary)


def debezium() -> None:
    variable = record("io.debezium.data.VariableScaleDecimal", scale="int", value="bytes")
    row = record("Value", id="int", price=logical("bytes", "decimal", precision=9, scale=2), any=variable, bio="string")
    envelope = avro_serializer(record("db.Envelope", before=["null", row], after=["null", "Value"], op="string"))
    key = (avro_serializer(record("db.Key", id="int")), {"id": 7})
    first = {"id": 7, "price": Decimal("1.50"), "any": {"scale": 1, "value": b"\xff"}, "bio": "long"}
    second = first | {"price": Decimal("2.50"), "bio": "__debezium_unavailable_value"}
    add("create", (envelope, {"before": None, "after": first, "op": "c"}), key)
    add("update", (envelope, {"before": None, "after": second, "op": "u"}), key)
    add("delete", (envelope, {"before": second, "after": None, "op": "d"}), key)


def protobuf() -> None:
    pool = descriptor_pool.Default()

    def field(name: str, number: int, kind: str, more: str = "") -> str:
        typed = f'type_name: "{kind}"' if kind.startswith(".") else f"type: TYPE_{kind.upper()}"
        return f'field {{ name: "{name}" number: {number} {typed} {more} }}'

    def load(text: str) -> None:
        pool.Add(text_format.Parse(f'syntax: "proto3" {text}', descriptor_pb2.FileDescriptorProto()))

    def new(name: str, content: dict) -> object:
        message = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))()
        return json_format.ParseDict(content, message)

    city = field("city", 1, "string")
    load(f'name: "common/address.proto" package: "common" message_type {{ name: "Address" {city} }}')
    known = (decimal_pb2, duration_pb2, struct_pb2, timestamp_pb2, wrappers_pb2, date_pb2)
    imports = ["common/address.proto", *(module.DESCRIPTOR.name for module in known)]
    repeated = "label: LABEL_REPEATED"
    load(f"""name: "shop.proto" package: "shop" dependency: {json.dumps(imports)}
        message_type {{ name: "Key" {field("id", 1, "int64")} }}
        message_type {{ name: "Shop" nested_type {{ name: "Order"
            {field("id", 1, "int64")} {field("full_name", 2, "string")} {field("paid", 3, "bool")}
            {field("status", 4, ".shop.Status")} {field("deltas", 5, "sint32", repeated)}
            {field("notes", 6, ".shop.Shop.Order.NotesEntry", repeated)}
            {field("price", 7, ".confluent.type.Decimal")} {field("at", 8, ".google.protobuf.Timestamp")}
            {field("count", 9, ".google.protobuf.Int32Value")} {field("address", 10, ".common.Address")}
            {field("mail", 11, "string", "oneof_index: 0")} {field("phone", 12, "uint64", "oneof_index: 0")}
            {field("ratio", 13, "float")} {field("blob", 14, "bytes")} {field("extra", 15, ".google.protobuf.Struct")}
            {field("took", 16, ".google.protobuf.Duration")} {field("day", 17, ".google.type.Date")}
            {field("children", 18, ".shop.Shop.Order", repeated)}
            oneof_decl {{ name: "contact" }}
            nested_type {{ name: "NotesEntry" options {{ map_entry: true }}
                {field("key", 1, "int32")} {field("value", 2, "string")} }}
        }} }}
        enum_type {{ name: "Status" value {{ name: "NEW" number: 0 }} value {{ name: "SENT" number: 1 }} }}""")
    order = new(
        "shop.Shop.Order",
        {
            "id": -9007199254740993,
            "full_name": "é",
            "status": "SENT",
            "deltas": [0, -1],
            "notes": {"-1": ""},
            "price": {"value": "BM4=", "scale": 2},
            "at": "2024-02-29T12:00:00.250Z",
            "count": 0,
            "address": {"city": "Oslo"},
            "phone": 2**64 - 1,
            "ratio": 0.1,
            "blob": "AP8=",
            "extra": {"list": [None, True, "x", 1.5]},
            "took": "-1.500s",
            "day": {"year": 2024, "month": 2, "day": 29},
            "children": [{}],
        },
    )
    key = new("shop.Key", {})
    add(
        "protobuf",
        (ProtobufSerializer(type(order), registry, BY_TOPIC), order),
        (ProtobufSerializer(type(key), registry, BY_TOPIC), key),
    )
    add("protobuf-header", (ProtobufSerializer(type(order), registry, BY_TOPIC | IN_HEADER), order))


def edition() -> None:
    text = """name: "edition.proto" syntax: "editions" edition: EDITION_2023 message_type { name: "Edition"
        field { name: "unset" number: 1 type: TYPE_INT32 default_value: "5" }
        field { name: "set" number: 2 type: TYPE_INT32 }
        field { name: "implicit" number: 3 type: TYPE_INT32 options { features { field_presence: IMPLICIT } } }
        field { name: "child" number: 4 type: TYPE_MESSAGE type_name: ".Edition"
            options { features { message_encoding: DELIMITED } } } }"""
    pool = descriptor_pool.Default()
    pool.Add(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()))
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Edition"))
    add("edition", (ProtobufSerializer(kind, registry, BY_TOPIC), kind(set=0, child=kind(unset=1))))


def json_schema() -> None:
    decimal = {"title": "org.apache.kafka.connect.data.Decimal", "type": "string", "connect.parameters": {"scale": "2"}}
    schema = {"title": "Order", "type": "object", "properties": {"price": {"oneOf": [{"type": "null"}, decimal]}}}
    add("json", (JSONSerializer(json.dumps(schema), registry, conf=BY_TOPIC), {"id": 2**53 + 1, "price": "BM4="}))


def replies() -> Iterable[tuple[str, dict]]:
    for subject in registry.get_subjects():
        found = registry.get_latest_version(subject)
        schema = found.schema
        reply = {"schema": schema.schema_str}
        if schema.schema_type != "AVRO":
            reply["schemaType"] = schema.schema_type
        if schema.references:
            reply["references"] = [reference.to_dict() for reference in schema.references]
        yield f"/schemas/ids/{found.schema_id}", reply
        yield f"/schemas/guids/{found.guid}", reply
        yield f"/subjects/{quote(subject, safe='')}/versions/{found.version}", reply


for make in (avro, debezium, protobuf, edition, json_schema):
    make()
print(json.dumps({"messages": messages, "replies": dict(replies()) if IS_MOCK else {}}))
