"""Joins several processes into one program, as `hl.distributed`."""

from __future__ import annotations

import atexit
import contextlib
import ipaddress
import itertools
import math
import numbers
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hostler.errors import ArgumentError, DeviceError, warn
from hostler.runtime import cuda, devices, pjrt

__all__ = ["initialize", "is_initialized", "process_count", "process_index"]

_MAX_SECONDS = 1_000_000


class _Role(NamedTuple):
    """What a launcher says of this process. None where it says nothing."""

    address: str | None = None
    size: int | None = None
    position: int | None = None
    index_on_machine: int | None = None
    several_machines: bool = False


class _Cluster(NamedTuple):
    client: Any
    service: Any
    size: int
    position: int
    timeout: int


_cluster: _Cluster | None = None
_rounds = itertools.count()


def _from_launcher(variables: Mapping[str, str]) -> _Role:
    def text(name: str) -> str:
        return variables.get(name, "").strip()

    def number(name: str) -> int | None:
        if text(name) and not text(name).isdecimal():
            raise ArgumentError(f"{name} is a whole number, not {variables[name]!r}")
        return int(text(name)) if text(name) else None

    host, port = text("MASTER_ADDR"), number("MASTER_PORT")
    if port is not None and text("TORCHELASTIC_USE_AGENT_STORE") == "True":
        port += 1  # torchrun's own store has the port itself.
    if text("RANK") or not text("SLURM_PROCID"):
        size, rank, local = map(number, ("WORLD_SIZE", "RANK", "LOCAL_RANK"))
        several = (number("LOCAL_WORLD_SIZE") or math.inf) < (size or 0)
    else:
        size, rank, local = map(number, ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"))
        several = (number("SLURM_NNODES") or 1) > 1
        nodes = text("SLURM_STEP_NODELIST") or text("SLURM_JOB_NODELIST")
        # The first of "node[03-06,09],other" is "node03".
        host = host or re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
        port = port or 20000 + (number("SLURM_JOB_ID") or 0) % 10000
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return _Role(f"{host}:{port}" if host and port else None, size, rank, local, several)


def _whole(value: Any, role: str, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ArgumentError(f"{role} is a whole number from {low} to {high}, not {value!r}")
    return int(value)


def initialize(
    address: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    *,
    timeout: int = 300,
    heartbeat_timeout: int = 60,
    local_address: str | None = None,
    local_device_ids: list[int] | None = None,
) -> None:
    """Waits for the other processes. Each calls this before it uses any device.

    Process 0 listens on `address`, "host:port", and on no other, unless a launcher has started
    several machines and the host's name stands for loopback. Nothing is authenticated or
    encrypted, so the network must be trusted. What is left out comes from the variables that
    torchrun or Slurm set.

    A process that has not arrived within `timeout` seconds makes the others raise a `DeviceError`.
    If one dies later, the others fail within about `heartbeat_timeout` seconds: a call raises a
    `DeviceError`, or XLA names the loss on stderr and aborts the process.

    CPUs exchange data at `local_address`, which by default is the one that leads to `address`.
    `local_device_ids` are this process's GPUs: by default the launcher's local rank, or all.
    """
    global _cluster
    if _cluster is not None or devices.any_started():
        raise DeviceError(
            "hl.distributed.initialize comes once, before any array or device is used"
        )
    given = (address, process_count, process_id)
    role = _from_launcher(os.environ) if None in given else _Role()
    found = [mine if mine is not None else its for mine, its in zip(given, role, strict=False)]
    for name, value in zip(("address", "process_count", "process_id"), found, strict=True):
        if value is None:
            raise ArgumentError(
                f"initialize needs {name}, and no launcher has set it",
                "pass it, or set MASTER_ADDR, MASTER_PORT, WORLD_SIZE and RANK",
            )
    address = str(found[0]).strip()
    count = _whole(found[1], "process_count", 1, 2**20)
    index = _whole(found[2], "process_id", 0, count - 1)
    timeout = _whole(timeout, "timeout", 1, _MAX_SECONDS)
    heartbeat_timeout = _whole(heartbeat_timeout, "heartbeat_timeout", 1, _MAX_SECONDS)
    address, listening, own_address = _addresses(address, index == 0, role.several_machines)

    service = pjrt.coordinator(listening, count, timeout, heartbeat_timeout) if index == 0 else None
    client = pjrt.member(address, index, timeout, heartbeat_timeout)
    if not _finishes(client.connect, timeout):
        raise DeviceError(
            f"the {count} processes did not all reach {address} within {timeout} s",
            "start each with the same address and count and its own id, or raise timeout=",
        )
    _cluster = _Cluster(client, service, count, index, timeout)
    atexit.register(_leave)
    if role.several_machines:
        # The coordinator's machine may know itself only by loopback. The others know better.
        outside = decide_together(address.rpartition(":")[0].strip("[]"), _not_loopback, "meet")
        own_address = _not_loopback([own_address, outside])
    with _needing_peers(f"listen on {local_address or own_address}"):
        collectives = pjrt.gloo(client, local_address or own_address)
    shared = {"distributed_client": client, "node_id": index, "num_nodes": count}
    minutes = -(-timeout // 60)
    devices.configure(
        "cpu",
        collectives=collectives,
        get_local_topology_timeout_minutes=minutes,
        get_global_topology_timeout_minutes=minutes,
        **shared,
    )
    if local_device_ids is None and role.index_on_machine is not None:
        # A launcher may show each process its own GPU alone, as `srun --gpus-per-task=1` does.
        local_device_ids = [role.index_on_machine % (cuda.visible_count() or 1)]
    visible = {} if local_device_ids is None else {"visible_devices": list(local_device_ids)}
    devices.configure("gpu", **shared, **visible)
    # A client starts only once every process starts its own, so none may wait until it is needed.
    with _needing_peers("list the devices"):
        devices.devices("all")


def _not_loopback(hosts: list[str]) -> str:
    return min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback)


def _addresses(address: str, listens: bool, several_machines: bool = False) -> tuple[str, str, str]:
    """In numbers: the coordinator's address, where it listens, and our host on the way there."""
    import socket

    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.\-]+)):([0-9]{1,5})", address)
    if parts is None or not 0 < int(parts[3]) < 65536:
        raise ArgumentError(f'the address is "host:port", such as "10.0.0.1:7400", not {address!r}')
    try:
        listed = socket.getaddrinfo(parts[1] or parts[2], parts[3], type=socket.SOCK_STREAM)
        family, *_, where = min(listed, key=lambda found: found[0] != socket.AF_INET)
        listening: tuple[Any, ...] = where
        # Debian gives a machine's own name the address 127.0.1.1, which no other can reach.
        is_named = not re.fullmatch(r"[0-9.]*|.*localhost.*", parts[2] or "")
        if listens and is_named and ipaddress.ip_address(where[0]).is_loopback:
            if several_machines:
                listening = ("0.0.0.0" if family == socket.AF_INET else "::", *where[1:])
            else:
                warn(
                    f"{parts[2]} is {where[0]!s} here, so only this machine can reach {address}; "
                    "for several machines, give the coordinator's address in numbers"
                )
        if listens:
            # XLA would share a port that is taken, and crashes on an address that is not ours.
            socket.create_server(listening, family=family).close()
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect(where)  # This sends nothing.
            own = str(route.getsockname()[0])
    except (OSError, UnicodeError) as error:
        verb = "listen on" if listens else "find"
        raise DeviceError(f"cannot {verb} {address}: {error}") from None
    form = "{}:{}" if family == socket.AF_INET else "[{}]:{}"
    return form.format(*where), form.format(*listening), own


def _finishes(work: Callable[[], None], seconds: int) -> bool:
    """XLA ends the process when a limit of its own passes, so the waiting is done here."""
    done = threading.Event()
    thread = threading.Thread(target=lambda: (work(), done.set()), daemon=True)  # type: ignore[func-returns-value]
    thread.start()
    thread.join(seconds)
    return done.is_set()


@contextlib.contextmanager
def _needing_peers(doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, DeviceError):
            raise
        cause = str(error).strip().splitlines()[:1]
        raise DeviceError(f"this process and its peers could not {doing}", *cause) from None


def _leave() -> None:
    """The coordinator must outlive the others. A process that has failed waits for nobody."""
    assert _cluster is not None
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return
    _cluster.client.shutdown()
    if _cluster.service is not None:
        _cluster.service.shutdown()


def is_initialized() -> bool:
    return _cluster is not None


def process_count() -> int:
    """1 before `initialize`."""
    return _cluster.size if _cluster else 1


def process_index() -> int:
    """0 before `initialize`."""
    return _cluster.position if _cluster else 0


def decide_together(report: str, decide: Callable[[list[str]], str], doing: str) -> str:
    """Process 0 decides from a report of each process, and all get its answer."""
    if _cluster is None:
        return decide([report])
    client, wait, round = _cluster.client, _cluster.timeout * 1000, f"hostler/{next(_rounds)}"
    with _needing_peers(doing):
        client.key_value_set(f"{round}/{_cluster.position}", report)
        if _cluster.position == 0:
            keys = [f"{round}/{index}" for index in range(_cluster.size)]
            answer = decide([client.blocking_key_value_get(key, wait) for key in keys])
            client.key_value_set(f"{round}/answer", answer)
            for key in keys:
                client.key_value_delete(key)
        answer = str(client.blocking_key_value_get(f"{round}/answer", wait))
    # Process 0 may exit next, and take the answer with it before the others have it.
    with contextlib.suppress(RuntimeError):
        client.wait_at_barrier(round, wait)
    return answer
