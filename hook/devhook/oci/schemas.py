"""The parts of a runtime's state and config that devhook reads. Go writes null for an empty list."""

from devhook.formats.schema import COUNT, FLAG, TEXT, array, mapping, nullable, published, record

_TEXTS = nullable(array(TEXT))
_ANNOTATIONS = nullable(mapping(TEXT))
_NUMBER = nullable({"type": "integer"})
_HOOKS = nullable(array(record({"path": TEXT, "args": _TEXTS}, "path")))
_ID_MAP = nullable(array(record({"containerID": COUNT, "hostID": COUNT, "size": COUNT}, "size")))
_DEVICE = record(
    {"path": TEXT, **dict.fromkeys(("major", "minor", "fileMode", "uid", "gid"), _NUMBER)}, "path"
)
_RULE = record({"allow": FLAG, "type": TEXT, "major": _NUMBER, "minor": _NUMBER, "access": TEXT})

STATE = published(
    "OCI state, as devhook reads it",
    record(
        {"id": TEXT, "bundle": TEXT, "pid": COUNT, "status": TEXT, "root": TEXT, "annotations": _ANNOTATIONS},
        "id",
        "bundle",
    ),
)

# Only this much is read of a container that asks for nothing, so nothing else in it can refuse it.
ENVIRONMENT = record({"process": nullable(record({"env": _TEXTS}))})

_PROCESS = record(
    {
        "env": _TEXTS,
        "args": _TEXTS,
        "user": nullable(record({"uid": COUNT, "gid": COUNT, "additionalGids": nullable(array(COUNT))})),
        "capabilities": nullable(record({"bounding": _TEXTS, "permitted": _TEXTS, "ambient": _TEXTS})),
        "noNewPrivileges": FLAG,
        "cwd": TEXT,
        "selinuxLabel": TEXT,
        "rlimits": nullable(array(record({"type": TEXT, "soft": {"type": "integer", "minimum": 0}}))),
    }
)
_LINUX = record(
    {
        "namespaces": nullable(array(record({"type": TEXT, "path": TEXT}, "type"))),
        "uidMappings": _ID_MAP,
        "gidMappings": _ID_MAP,
        "devices": nullable(array(_DEVICE)),
        "resources": nullable(record({"devices": nullable(array(_RULE))})),
        "cgroupsPath": TEXT,
        "mountLabel": TEXT,
    }
)
CONFIG = published(
    "OCI config.json, as devhook reads it",
    record(
        {
            "root": record({"path": TEXT}, "path"),
            "process": _PROCESS,
            "mounts": nullable(
                array(
                    record(
                        {"destination": TEXT, "source": TEXT, "type": TEXT, "options": _TEXTS}, "destination"
                    )
                )
            ),
            "hooks": nullable(
                record(
                    dict.fromkeys(("prestart", "createRuntime", "createContainer", "startContainer"), _HOOKS)
                )
            ),
            "annotations": _ANNOTATIONS,
            "linux": nullable(_LINUX),
        },
        "root",
        "process",
    ),
)

RESOURCES = record({"devices": nullable(array(_RULE))})
