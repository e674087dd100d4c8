"""Prints the chart's values.schema.json, with which Helm rejects a mistake in the policy."""

import json

from devhook.policy import policy_schema

policy = {key: value for key, value in policy_schema().items() if key != "$schema"}
path = {"type": "string", "pattern": "^/"}
properties = {"policy": policy, "hostDirectory": path, "nriSocket": path, "openshift": {"type": "boolean"}}
print(json.dumps({"type": "object", "properties": properties}, indent=2))
