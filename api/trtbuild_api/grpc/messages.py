"""The part of KServe's and Triton's protobuf messages that this server reads or writes.

Only numbers and types cross the wire, so messages of one form share a type. They have a descriptor pool of their own,
and cannot clash with tritonclient's.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_ENUMS = {
    "DataType": {
        "TYPE_INVALID": 0,
        "TYPE_BOOL": 1,
        "TYPE_UINT8": 2,
        "TYPE_INT32": 8,
        "TYPE_INT64": 9,
        "TYPE_FP16": 10,
        "TYPE_FP32": 11,
    },
    "Format": {"FORMAT_NONE": 0},
}
# Each field as a .proto file declares it, by its number. `map` has string keys.
_MESSAGES: dict[str, dict[int, str]] = {
    "Empty": {},
    "Live": {1: "bool live"},
    "Ready": {1: "bool ready"},
    "ServerMetadata": {1: "string name", 2: "string version", 3: "repeated string extensions"},
    "ModelRequest": {1: "string name", 2: "string version"},
    "ModelMetadata": {
        1: "string name",
        2: "repeated string versions",
        3: "string platform",
        4: "repeated Tensor inputs",
        5: "repeated Tensor outputs",
    },
    "Parameter": {1: "bool bool_param", 2: "int64 int64_param", 3: "string string_param"},
    # An input's `contents` and the raw contents are left to tensors.py, because protobuf would copy them.
    "Tensor": {
        1: "string name",
        2: "string datatype",
        3: "repeated int64 shape",
        4: "map Parameter parameters",
    },
    "RequestedOutput": {1: "string name", 2: "map Parameter parameters"},
    "InferRequest": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        5: "repeated Tensor inputs",
        6: "repeated RequestedOutput outputs",
    },
    "InferResponse": {
        1: "string model_name",
        2: "string model_version",
        3: "string id",
        4: "map Parameter parameters",
        5: "repeated Tensor outputs",
    },
    "InputConfig": {1: "string name", 2: "DataType data_type", 3: "Format format", 4: "repeated int64 dims"},
    "OutputConfig": {1: "string name", 2: "DataType data_type", 3: "repeated int64 dims"},
    "DynamicBatching": {2: "uint64 max_queue_delay_microseconds"},
    "ConfigParameter": {1: "string string_value"},
    "ModelConfig": {
        1: "string name",
        2: "string platform",
        4: "int32 max_batch_size",
        5: "repeated InputConfig input",
        6: "repeated OutputConfig output",
        11: "DynamicBatching dynamic_batching",
        14: "map ConfigParameter parameters",
        17: "string backend",
    },
    "ConfigResponse": {1: "ModelConfig config"},
    "IndexRequest": {2: "bool ready"},
    "IndexEntry": {1: "string name", 2: "string version", 3: "string state", 4: "string reason"},
    "Index": {1: "repeated IndexEntry models"},
}


def _declare(message: Any, fields: dict[int, str]) -> None:
    for number, declaration in fields.items():
        *label, kind, name = declaration.split()
        field = message.field.add(name=name, number=number)
        field.label = field.LABEL_REPEATED if label else field.LABEL_OPTIONAL
        if label == ["map"]:
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _declare(entry, {1: "string key", 2: f"{kind} value"})
            kind = entry.name
        if kind.islower():
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = field.TYPE_ENUM if kind in _ENUMS else field.TYPE_MESSAGE, kind


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    for name, values in _ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": x, "number": number} for x, number in values.items()])
    for name, fields in _MESSAGES.items():
        _declare(file.message_type.add(name=name), fields)
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(x) for name, x in described.message_types_by_name.items()}


MESSAGES = _classes()
