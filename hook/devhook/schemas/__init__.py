"""Every schema that `devhook schema` prints."""

from devhook.formats.schema import published
from devhook.model import Json
from devhook.oci.schemas import CONFIG, STATE
from devhook.policy import policy_schema
from devhook.records.schemas import GRANT
from devhook.schemas.output import output_schemas
from devhook.snapshot.schema import snapshot_schema


def published_schemas() -> dict[str, Json]:
    inputs = {"state": STATE, "config": CONFIG, "policy": policy_schema(), "snapshot": snapshot_schema()}
    outputs = {name: published(f"devhook {name} --json", schema) for name, schema in output_schemas().items()}
    return {**inputs, "grant": GRANT, **outputs}
