"""Read what the checks need of the devices that a container has, and of its image."""

from collections.abc import Mapping

from devhook.families import family_named
from devhook.host import Host
from devhook.linux.image import Image
from devhook.linux.rooted import Root
from devhook.model.grant import Grant


def with_details(host: Host, grant: Grant) -> Grant:
    read = family_named(grant.family).steps().read_details
    return grant._replace(details=read(host, grant)) if read and grant.held else grant


def with_image(grant: Grant, root: Root, env: Mapping[str, str], cwd: str = "/") -> Grant:
    steps = family_named(grant.family).steps()
    if not steps.read_image or not (grant.held or grant.files):
        return grant
    grant = grant._replace(image=steps.read_image(Image(root, env, cwd), grant))
    return grant._replace(files=steps.files_for_image(grant)) if steps.files_for_image else grant
