"""An OCI bundle on disk, and the state that leads to it."""

import os
from collections.abc import Callable
from typing import TypeVar

from devhook.errors import BadInput
from devhook.formats.documents import read_json
from devhook.formats.fields import read_typed
from devhook.linux.files import document_name
from devhook.model import Json
from devhook.oci.config import Config, State, read_config, read_environment, read_state
from devhook.request import Request, parse_env

T = TypeVar("T")


def read_as(reader: Callable[[object], T], document: Json, schema_name: str, path: str) -> T:
    def schema() -> Json:
        from devhook.oci import schemas

        return schemas.BY_NAME[schema_name]

    return read_typed(reader, document, schema, document_name(path))


def load_state(path: str) -> State:
    return read_as(read_state, read_json(path), "state", path)


class Bundle:
    def __init__(self, directory: str, config_name: str = "config.json") -> None:
        self.directory = directory
        self.path = os.path.join(directory, config_name)
        # As it is written, for the wrapper to edit.
        self.document = read_json(self.path)
        self.request = Request(parse_env(read_as(read_environment, self.document, "environment", self.path)))

    def config(self) -> Config:
        config = read_as(read_config, self.document, "config", self.path)
        if not config.root.isprintable():
            raise BadInput(f"{self.path}: root.path: not a valid path")
        return config

    def rootfs(self, config: Config) -> str:
        return os.path.realpath(os.path.join(self.directory, config.root))
