"""Hosts on this machine, each with its own network stack, name and /etc/hosts, around a switch.

They are namespaces that a sleeping process holds, so nothing of them outlives it. They have no
route to anything but each other.
"""

import os
import shlex
import subprocess
from contextlib import ExitStack, contextmanager

from processes import require, running, unavailable, wait_until

NAMESPACES = ["--net", "--uts", "--mount"]
ADMIN_PATH = {"PATH": f"{os.environ['PATH']}:/usr/sbin"}


class Host:
    def __init__(self, name, address, stack):
        self.name = name
        self.address = address
        holder = stack.enter_context(running(["unshare", *NAMESPACES, "sleep", "inf"], os.devnull))
        wait_until(lambda: holder.name() == "sleep")
        self.pid = holder.pid

    def command(self, *arguments, cwd="."):
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES]
        return [*enter, "env", f"--chdir={os.path.abspath(cwd)}", *map(str, arguments)]

    def run(self, *lines):
        script = self.command("sh", "-ec", "\n".join(lines))
        subprocess.run(script, check=True, env=os.environ | ADMIN_PATH)

    def hide(self, folder):
        """Give this host a disk of its own at that place."""
        self.run(f"mount -t tmpfs none {shlex.quote(str(folder))}")


class Network:
    """As on Debian, each host's own name resolves to 127.0.1.1. It knows the others' names."""

    def __init__(self, names, folder, stack):
        self._switch = Host("switch", None, stack)
        self._switch.run("ip link add switch type bridge", "ip link set switch up")
        self.hosts = [Host(name, f"198.18.0.{n}", stack) for n, name in enumerate(names, 1)]
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        for host in self.hosts:
            others = [f"{each.address} {each.name}" for each in self.hosts if each is not host]
            lines = ["127.0.0.1 localhost", f"127.0.1.1 {host.name}", *others, ""]
            host.etc_hosts = folder / f"hosts-of-{host.name}"
            host.etc_hosts.write_text("\n".join(lines))
            host.run(
                f"hostname {host.name}",
                f"mount --bind {shlex.quote(str(host.etc_hosts))} /etc/hosts",
                f"mount --bind {shlex.quote(str(folder / 'nsswitch.conf'))} /etc/nsswitch.conf",
                "ip link set lo up",
                # The first interface leads nowhere, and has the same address on every host.
                "ip link add eth0 type veth peer name nowhere",
                "ip address add 198.19.0.1/24 dev eth0",
                "ip link set nowhere up",
                "ip link set eth0 up",
                f"ip link add fabric0 type veth peer name {host.name} netns {self._switch.pid}",
                f"ip address add {host.address}/24 dev fabric0",
                "ip link set fabric0 up",
            )
            self.connect(host)

    def connect(self, host):
        self._switch.run(f"ip link set {host.name} master switch up")

    @contextmanager
    def cut_off(self, host):
        """The host's link stays up, and all that it carries is lost."""
        self._switch.run(f"ip link set {host.name} nomaster")
        try:
            yield
        finally:
            self.connect(host)


@contextmanager
def network_of(names, folder):
    require("ip", "unshare", "nsenter")
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        unavailable("making hosts from namespaces takes root")
    with ExitStack() as stack:
        yield Network(names, folder, stack)
