"""`restore` from a checkpoint, with a stand-in for CRIU."""


def restore(bundle):
    machine, images = bundle.machine, f"{bundle.directory}/checkpoint"
    machine.write(
        "/usr/local/sbin/criu",
        f'#!/bin/sh\nexec {machine.python} {machine.repo}/tests/standins/criu "$@"\n',
        0o755,
    )
    machine.write(f"{images}/descriptors.json", "[]")
    bundle.save()
    return machine.run(
        *bundle.runtime, "restore", "--image-path", images, "--bundle", bundle.directory, bundle.name
    )


def passing_on_to_echo(bundle):
    bundle.through_wrapper().runtime[1] = "--devhook-runtime=/bin/echo"
    return bundle
