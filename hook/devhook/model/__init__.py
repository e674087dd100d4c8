"""The records that every other part passes around. Nothing here reads or changes anything."""

from typing import Any

Json = dict[str, Any]
