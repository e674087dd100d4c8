"""An OCI bundle on disk, and the state that leads to it."""

import os

from devhook.errors import BadInput
from devhook.formats.documents import conform, load_json
from devhook.oci import schemas
from devhook.oci.config import Config, State, read_config
from devhook.request import Request, parse_env


def load_state(path: str) -> State:
    state = load_json(path, schemas.STATE)
    return State(state["id"], state["bundle"], state.get("pid", 0), "root" in state)


class Bundle:
    def __init__(self, directory: str, config_name: str = "config.json") -> None:
        self.directory = directory
        self.path = os.path.join(directory, config_name)
        # As it is written, for the wrapper to edit.
        self.document = load_json(self.path, schemas.ENVIRONMENT)
        self.request = Request(parse_env((self.document.get("process") or {}).get("env") or ()))

    def config(self) -> Config:
        conform(self.document, schemas.CONFIG, self.path)
        config = read_config(self.document)
        if not config.root.isprintable():
            raise BadInput(f"{self.path}: root.path: not a valid path")
        return config

    def rootfs(self, config: Config) -> str:
        return os.path.realpath(os.path.join(self.directory, config.root))
