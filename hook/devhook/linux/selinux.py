"""Asks the kernel whether SELinux lets a process label use a character device, without opening it.

access(2) cannot tell: it answers for the caller, and a hook runs in the runtime's unconfined domain.
"""

import errno
import os

from devhook.linux.files import ABSENT, drain, exists, read_attribute

_SELINUXFS = "/sys/fs/selinux"
_CLASS = "class/chr_file"
_PERMISSIVE_DOMAIN = 1


class Enforcer:
    """What the enforced policy lets one process label do.

    It holds selinuxfs open, so it answers after a fork, a change of user or namespace, and a chroot.
    """

    def __init__(self, label: str, selinuxfs: int) -> None:
        self.label = label
        self._selinuxfs = selinuxfs
        self._verdicts: dict[tuple[str, int, bool], bool] = {}

    def __del__(self) -> None:
        os.close(self._selinuxfs)

    def denies(self, node: int | str, access: int, mapped: bool = True) -> str:
        """The node's label if a job cannot use the node, or else "".

        `node` is an O_PATH descriptor, which is read through the caller's /proc, or after a chroot a path.
        `access` is made of os.R_OK and os.W_OK. `mapped` says whether jobs call mmap on the node.
        """
        path = f"/proc/self/fd/{node}" if isinstance(node, int) else node
        node_label = _text(os.getxattr(path, "security.selinux"))
        question = (node_label, access, mapped)
        if question not in self._verdicts:
            self._verdicts[question] = self._allows(node_label, self._needed(access, mapped))
        return "" if self._verdicts[question] else node_label

    def _needed(self, access: int, mapped: bool) -> list[str]:
        needs = {
            "open": self._number("policy_capabilities/open_perms"),
            "read": access & os.R_OK,
            "write": access & os.W_OK,
            "ioctl": True,
            "map": mapped,
        }
        return [permission for permission, needed in needs.items() if needed]

    def _allows(self, node_label: str, permissions: list[str]) -> bool:
        # Each policy numbers classes and permissions in its own way, from 1, and may leave some out.
        class_number = self._number(f"{_CLASS}/index")
        numbers = [self._number(f"{_CLASS}/perms/{permission}") for permission in permissions]
        allows_unknown = all(numbers) or not self._number("deny_unknown")
        if not class_number:
            return allows_unknown
        allowed, flags = self._decision(node_label, class_number)
        allows_known = all(allowed >> (number - 1) & 1 for number in numbers if number)
        return (allows_known and allows_unknown) or bool(flags & _PERMISSIVE_DOMAIN)

    def _decision(self, node_label: str, class_number: int) -> tuple[int, int]:
        """The bits of the allowed permissions, and the domain's flags."""
        try:
            answer = self._ask("access", f"{self.label} {node_label} {class_number}")
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # Root is shown a label that the policy does not define, which the kernel treats as this one.
            unlabeled = self._ask("initial_contexts/unlabeled")
            answer = self._ask("access", f"{self.label} {unlabeled} {class_number}")
        allowed, _decided, _audit_allow, _audit_deny, _sequence, flags = answer.split()[:6]
        return int(allowed, 16), int(flags, 16)

    def _number(self, name: str) -> int:
        """0 if the policy has no such entry."""
        try:
            return int(self._ask(name))
        except ABSENT:
            return 0

    def _ask(self, name: str, question: str = "") -> str:
        """Read a file of selinuxfs. One that takes a question answers only once for each open."""
        try:
            fd = os.open(name, os.O_RDWR if question else os.O_RDONLY, dir_fd=self._selinuxfs)
            try:
                if question:
                    os.write(fd, os.fsencode(question))
                return _text(drain(fd))
            finally:
                os.close(fd)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"{_SELINUXFS}/{name}") from None


def enforcer_for(label: str) -> Enforcer | None:
    """None if the label is empty, or SELinux is off or permissive. Call it while /sys is the host's."""
    if not label or read_attribute(f"{_SELINUXFS}/enforce") != "1":
        return None
    return Enforcer(label, os.open(_SELINUXFS, os.O_PATH | os.O_DIRECTORY))


def process_label(pid: int) -> str:
    """Empty if SELinux is off, or the process has ended."""
    # Without SELinux, that file is another security module's, or cannot be read.
    if not exists(f"{_SELINUXFS}/enforce"):
        return ""
    return read_attribute(f"/proc/{pid}/attr/current").rstrip("\0")


def _text(data: bytes) -> str:
    return os.fsdecode(data).rstrip("\0\n")
