"""How the engines come to call the hook. The hook files here are links to those at the top of the tree."""

ENGINES = ("podman", "crio", "containerd", "docker", "enroot", "apptainer")
# Their hook runs as the job's user.
UNPRIVILEGED = ("enroot", "apptainer")
