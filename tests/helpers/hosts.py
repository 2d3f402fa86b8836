"""Test hosts: network namespaces on a bridge of their own, with no route to anything else."""

import contextlib
import os
import shlex
import shutil
import subprocess
import uuid
from dataclasses import dataclass

from helpers.support import require


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@dataclass
class Host:
    namespace: str
    address: str

    @property
    def prefix(self):
        return ("ip", "netns", "exec", self.namespace)

    @property
    def bytes_sent(self):
        counter = [*self.prefix, "cat", "/sys/class/net/net0/statistics/tx_bytes"]
        return int(subprocess.run(counter, capture_output=True, check=True).stdout)

    def filter(self, *rules):
        """Replace its input rules."""
        table = "table inet test { chain input { type filter hook input priority 0; iif lo accept; "
        script = f"flush ruleset\n{table}{''.join(f'{rule}; ' for rule in rules)}}}; }}\n"
        subprocess.run([*self.prefix, "nft", "-f", "-"], input=script, text=True, check=True)


@contextlib.contextmanager
def network(count):
    require(os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft"), "root, iproute2 and nftables")
    switch = f"stm-{uuid.uuid4().hex[:8]}"
    hosts = [Host(f"{switch}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as stack:
        for namespace in (switch, *(host.namespace for host in hosts)):
            _ip("netns", "add", namespace)
            stack.callback(_ip, "netns", "delete", namespace)
            _ip("-n", namespace, "link", "set", "lo", "up")
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            port = f"port{number}"
            _ip("-n", switch, "link", "add", port, "type", "veth", "peer", "name", "net0", "netns", host.namespace)
            _ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "net0")
            _ip("-n", host.namespace, "link", "set", "net0", "up")
        yield hosts


def with_small_disks(*folders, megabytes):
    """A prefix for a command that then has a disk of its own on each of these folders."""
    require(os.geteuid() == 0 and shutil.which("unshare"), "root and unshare")
    mounts = "".join(f"mount -t tmpfs -o size={megabytes}m small {shlex.quote(str(each))} && " for each in folders)
    return "unshare", "--mount", "sh", "-c", f'{mounts}exec "$@"', "sh"
