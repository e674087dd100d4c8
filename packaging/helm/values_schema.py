"""Prints the chart's values.schema.json, with which Helm rejects a mistake in a policy."""

import json

from devhook.formats.schema import COUNT, FLAG, TEXT, mapping, record
from devhook.policy import policy_schema

policy = {"$ref": "#/definitions/policy"}
path = {"type": "string", "pattern": "^/"}
pool = record({"nodeSelector": mapping(TEXT), "policy": policy}, "nodeSelector", "policy", closed=True)
monitoring = {"enabled": FLAG, "interval": TEXT, "labels": mapping(TEXT), "dashboardLabels": mapping(TEXT)}
properties = {
    "policy": policy,
    "pools": mapping(pool),
    "taint": record({"enabled": FLAG, "maxNodes": COUNT}, closed=True),
    "monitoring": record(monitoring, closed=True),
    "hostDirectory": path,
    "nriSocket": path,
    "openshift": FLAG,
}
definitions = {"policy": {key: value for key, value in policy_schema().items() if key != "$schema"}}
print(json.dumps({"type": "object", "properties": properties, "definitions": definitions}, indent=2))
