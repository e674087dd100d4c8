"""The agent's log: a line of key=value pairs for each event, on stderr."""

import sys

import structlog
from structlog.processors import KeyValueRenderer, TimeStamper, add_log_level

# The renderer quotes each value, so that no pod's text can forge a line.
log = structlog.wrap_logger(
    structlog.WriteLogger(sys.stderr),
    [add_log_level, TimeStamper("iso", key="time"), KeyValueRenderer(key_order=["time", "level", "event"])],
)
