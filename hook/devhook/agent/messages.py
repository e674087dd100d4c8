"""The fields that the agent uses of ttrpc's, NRI's and the kubelet's messages."""

from collections.abc import Mapping
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bool": _Field.TYPE_BOOL,
    "bytes": _Field.TYPE_BYTES,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
    "string": _Field.TYPE_STRING,
    "uint64": _Field.TYPE_UINT64,
}


def define(layouts: Mapping[str, Mapping[str, tuple[int, str]]]) -> SimpleNamespace:
    """A class for each message, from its fields' numbers and types. A type that ends in [] is repeated."""
    file = descriptor_pb2.FileDescriptorProto(name="messages", syntax="proto3")
    for name, fields in layouts.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            kind = spelled.removesuffix("[]")
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_OPTIONAL if kind == spelled else _Field.LABEL_REPEATED
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = kind
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return SimpleNamespace(
        **{
            name: message_factory.GetMessageClass(each)
            for name, each in described.message_types_by_name.items()
        }
    )


TTRPC = define(
    {
        "Request": {"service": (1, "string"), "method": (2, "string"), "payload": (3, "bytes")},
        "Status": {"code": (1, "int32"), "message": (2, "string")},
        "Response": {"status": (1, "Status"), "payload": (2, "bytes")},
    }
)

NRI = define(
    {
        "Registration": {"name": (1, "string"), "index": (2, "string")},
        "Configuration": {"runtime": (2, "string"), "version": (3, "string")},
        "Subscription": {"events": (2, "int32")},
        "Snapshot": {"pods": (1, "Pod[]"), "containers": (2, "Container[]"), "more": (3, "bool")},
        "SnapshotAnswer": {"more": (2, "bool")},
        "Creation": {"pod": (1, "Pod"), "container": (2, "Container")},
        "CreationAnswer": {"adjust": (1, "Adjustment")},
        "Change": {"event": (1, "int32"), "pod": (2, "Pod"), "container": (3, "Container")},
        "Adjustment": {
            "annotations": (2, "Variable[]"),
            "env": (4, "Variable[]"),
            "hooks": (5, "Hooks"),
            "rlimits": (7, "Limit[]"),
        },
        "Pod": {
            "id": (1, "string"),
            "name": (2, "string"),
            "uid": (3, "string"),
            "namespace": (4, "string"),
            "annotations": (6, "Variable[]"),
            "runtime_handler": (7, "string"),
        },
        "Container": {
            "id": (1, "string"),
            "pod_id": (2, "string"),
            "name": (3, "string"),
            "state": (4, "int32"),
            "annotations": (6, "Variable[]"),
            "env": (8, "string[]"),
            "mounts": (9, "Mount[]"),
            "hooks": (10, "Hooks"),
            "linux": (11, "Linux"),
            "pid": (12, "int32"),
            "rlimits": (13, "Limit[]"),
        },
        "Mount": {"destination": (1, "string"), "type": (2, "string"), "source": (3, "string")},
        "Hooks": {
            "prestart": (1, "Hook[]"),
            "createRuntime": (2, "Hook[]"),
            "createContainer": (3, "Hook[]"),
            "startContainer": (4, "Hook[]"),
        },
        "Hook": {
            "path": (1, "string"),
            "args": (2, "string[]"),
            "env": (3, "string[]"),
            "timeout": (4, "Number"),
        },
        "Linux": {
            "namespaces": (1, "Namespace[]"),
            "devices": (2, "Device[]"),
            "resources": (3, "Resources"),
        },
        "Namespace": {"type": (1, "string")},
        "Device": {"path": (1, "string")},
        "Resources": {"devices": (7, "Rule[]")},
        "Rule": {
            "allow": (1, "bool"),
            "type": (2, "string"),
            "major": (3, "Number"),
            "minor": (4, "Number"),
            "access": (5, "string"),
        },
        "Number": {"value": (1, "int64")},
        "Variable": {"key": (1, "string"), "value": (2, "string")},
        "Limit": {"type": (1, "string"), "hard": (2, "uint64"), "soft": (3, "uint64")},
    }
)

# A device plugin's answer for one container.
KUBELET = define(
    {
        "Answer": {"env": (1, "Variable[]"), "nodes": (3, "Node[]")},
        "Variable": {"key": (1, "string"), "value": (2, "string")},
        "Node": {"path": (1, "string")},
    }
)
