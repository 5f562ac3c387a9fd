"""Test hosts with RDMA: two QEMU guests with Soft-RoCE, whose only network is a link between them.

They see this machine's files, read-only. `tools/release-check rdma` fetches what they need.
"""

import contextlib
import functools
import os
import shlex
import shutil
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from harness import FOLDERS, PATIENCE, ROOT, Child, output_of

UNPACKED = ROOT / "build/guest"  # Debian's kernel and busybox.
UCX = ROOT / "build/ucx/lib"  # UCX 1.13 aborts on Soft-RoCE.
ADDRESSES = ("192.0.2.1", "192.0.2.2")
MODULES = "virtio_pci virtio_net virtio_console 9pnet_virtio 9p crc32_generic rdma_rxe sch_netem"
QEMU = "qemu-system-x86_64 -nodefaults -display none -no-reboot -cpu max -m 1G -serial stdio"

# The kernel turns the `address=` of its command line into a variable.
INIT = """#!/busybox sh
set -e
for module in {modules}; do /busybox insmod $module; done
/busybox mkdir /host
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sysfs /host/sys
/busybox mount -t devtmpfs devtmpfs /host/dev
/busybox mkdir /host/dev/shm
export {variables}
exec /busybox chroot /host /bin/sh -ec '
  ip link set lo up
  ip address add $address/24 dev eth0
  ip link set eth0 up
  rdma link add rxe0 type rxe netdev eth0
  "$@" 3<>$(echo /dev/vport*)' - {agent}
"""


def make_initrd(folder, version):
    output_of("/sbin/depmod", "-b", UNPACKED, version)
    needed = output_of("/sbin/modprobe", "-d", UNPACKED, "-S", version, "-aD", *MODULES.split())
    paths = [line[7:].strip() for line in needed.splitlines() if line.startswith("insmod ")]
    modules = [Path(shutil.copy(path, folder)).name for path in dict.fromkeys(paths)]
    busybox = shutil.copy(next(UNPACKED.glob("**/bin/busybox")), folder)
    variables = {name: value for name, value in os.environ.items() if name.startswith("HCCL")}
    variables |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LD_LIBRARY_PATH": UCX}
    variables |= {"HOME": "/dev/shm", "TMPDIR": "/dev/shm"}
    start = f"import sys; sys.path[:0] = {FOLDERS!r}; import guests; guests.serve()"
    (folder / "init").write_text(
        INIT.format(
            modules=" ".join(modules),
            variables=shlex.join(f"{name}={value}" for name, value in variables.items()),
            agent=shlex.join([sys.executable, "-c", start]),
        )
    )
    (folder / "init").chmod(0o755)
    names = "\n".join(["init", "busybox", *modules])
    output_of(busybox, "cpio", "-o", "-H", "newc", "-F", "initrd", stdin=names, cwd=folder)
    return folder / "initrd"


def kvm_works(kernel):
    """A nested /dev/kvm may open and yet run nothing, so boot as far as the missing root."""
    probe = [*QEMU.split(), "-accel", "kvm", "-kernel", kernel, "-append", "console=ttyS0 panic=-1"]
    with contextlib.suppress(AssertionError, subprocess.TimeoutExpired):
        return "Unable to mount root" in output_of(*probe, timeout=10)
    return False


def serve():
    """In a guest: run the functions that the test sends."""
    test = Connection(3)
    while True:
        try:
            function, args, options = test.recv()
            test.send((True, function(*args, **options)))
        except Exception:
            test.send((False, traceback.format_exc()))


_children = []


def start_child(function, *args, **variables):
    _children.append(Child(function, *args, **variables))
    return len(_children) - 1


def use_child(index, method, *args):
    return getattr(_children[index], method)(*args)


class Guest(contextlib.AbstractContextManager):
    def __init__(self, command, link):
        self._pipe, theirs = Pipe()
        devices = (
            f"-netdev socket,id=link,fd={link.fileno()}"
            f" -chardev socket,id=test,fd={theirs.fileno()}"
            " -device virtio-serial -device virtserialport,chardev=test"
            " -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        )
        with theirs, link:
            self._qemu = subprocess.Popen(
                [*command, *devices.split()],
                stdin=subprocess.DEVNULL,
                pass_fds=[link.fileno(), theirs.fileno()],
            )

    def call(self, function, *args, **options):
        """Return function(*args, **options) from within the guest."""
        self._pipe.send((function, args, options))
        # Longer than a Child's patience, so that a rank's hang is reported as such.
        if not self._pipe.poll(3 * PATIENCE):
            self._qemu.kill()  # Or its late answer would be taken for the next one.
            raise AssertionError("the guest hangs")
        succeeded, value = self._pipe.recv()
        assert succeeded, value
        return value

    def rdma_packets_sent(self):
        counter = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
        return int(self.call(counter.read_text))

    @contextlib.contextmanager
    def muted(self):
        """Within the block, every packet to the other guest is lost."""
        self.call(output_of, "tc", "qdisc", "add", "dev", "eth0", "root", "netem", "loss", "100%")
        try:
            yield
        finally:
            self.call(output_of, "tc", "qdisc", "del", "dev", "eth0", "root")

    def __exit__(self, *exception):
        self._qemu.kill()
        self._qemu.wait()
        self._pipe.close()


class GuestChild(contextlib.AbstractContextManager):
    """A Child in a guest, with the same methods."""

    def __init__(self, guest, function, *args, **variables):
        self._guest, self._index = guest, guest.call(start_child, function, *args, **variables)

    def __getattr__(self, method):
        return functools.partial(self._guest.call, use_child, self._index, method)

    def __exit__(self, *exception):
        self._guest.call(use_child, self._index, "__exit__")


@contextlib.contextmanager
def boot(folder):
    """Give the two guests."""
    (kernel,) = UNPACKED.glob("boot/vmlinuz-*")
    initrd = make_initrd(folder, kernel.name.removeprefix("vmlinuz-"))
    accelerator = "kvm" if kvm_works(kernel) else "tcg"
    print(f"The guests run on {accelerator}")
    shared = [*QEMU.split(), "-accel", accelerator, "-kernel", kernel, "-initrd", initrd]
    with contextlib.ExitStack() as stack:
        guests = []
        for index, link in enumerate(socket.socketpair()):
            own = ["-device", f"virtio-net,netdev=link,romfile=,mac=52:54:00:00:00:0{index}"]
            own += ["-append", f"console=ttyS0 quiet panic=-1 address={ADDRESSES[index]}"]
            guests.append(stack.enter_context(Guest(shared + own, link)))
        for guest in guests:
            guest.rdma_packets_sent()  # Waits for the boot.
        yield guests


@contextlib.contextmanager
def spread(guests, function, *args, **variables):
    """Give the GuestChild of each rank, one in each guest."""
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", **variables}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(GuestChild(guest, function, *args, RANK=str(rank), **shared))
            for rank, guest in enumerate(guests)
        ]
