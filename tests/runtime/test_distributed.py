"""Real processes on this machine, which meet at a free port of 127.0.0.1 and talk over Gloo."""

import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hostler as hl
from hostler.runtime import distributed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "train_sharded.py"
QUICK_COMPILES = "--xla_backend_optimization_level=0"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments, **variables):
        inherited = {n: text for n, text in os.environ.items() if not n.lower().endswith("_proxy")}
        paths = os.pathsep.join([str(ROOT), str(EXAMPLE.parent), *sys.path])
        own = {"HOSTLER_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": paths}
        own["XLA_FLAGS"] = QUICK_COMPILES
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=inherited | own | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [output for output, _ in outputs]


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def test_training_goes_on_from_the_checkpoint_after_a_process_is_killed(start):
    def train(count, steps, strategy):
        cluster = ["--address", free_address(), "--process-count", count, "--cpu-devices", 1]
        options = ["--steps", steps, "--strategy", strategy, "--checkpoint", "saved"]
        options += ["--heartbeat-timeout", 10]
        return [start(EXAMPLE, *cluster, *options, "--process-id", i) for i in range(count)]

    first, second = train(2, 10_000, "fully-sharded")
    seen = ""
    while 2 not in losses(seen):
        line = first.stdout.readline()
        assert line, first.stderr.read()
        seen += line
    second.kill()
    assert first.wait(timeout=30) != 0
    before = losses(seen + first.stdout.read())
    assert re.search(
        "another process was lost|peers could not|Terminating process", first.stderr.read()
    )

    steps = max(before) + 5
    after = losses(finish(train(4, steps, "both"))[0])
    # The kill may come between a save and its line.
    assert min(after) in (max(before) + 1, max(before) + 2) and max(after) == steps - 1
    alone = losses(finish([start(EXAMPLE, "--steps", steps, "--cpu-devices", 1)])[0])
    assert before | after == pytest.approx({step: alone[step] for step in before | after}, 1e-4)


GRADIENTS = """
import sys
import numpy as np, hostler as hl, train_sharded as gpt
from hostler import P

hl.distributed.initialize(local_address="127.0.0.1")
count, rank = hl.distributed.process_count(), hl.distributed.process_index()
assert len(hl.devices()) == count and hl.local_devices() == [hl.devices()[rank]]

config, rng = gpt.Config(layers=1), np.random.default_rng(0)
weights = gpt.make_weights(config, lambda _, shape: rng.normal(0, 0.05, shape).astype("f4"))
inputs = (weights, gpt.batch(config, 0))
function = hl.value_and_grad(lambda w, x: gpt.loss_of(config, w, x, hl.random.key(1)))
expected = hl.tree.leaves(hl.jit(function)(*inputs)) if rank == 0 else []
for strategy in ("data-parallel", "fully-sharded", "tensor-parallel"):
    mesh, specs = gpt.make_mesh(strategy, hl.devices()), gpt.weight_specs(strategy)
    step = hl.jit(function, mesh=mesh, in_shardings=(specs, P("data")), out_shardings=P())
    for x, y in zip(map(np.asarray, hl.tree.leaves(step(*inputs))), map(np.asarray, expected)):
        print("error", np.abs(x - y).max() / np.abs(y).max())

mesh = hl.make_mesh(count, "data")
w = hl.load(f"whole_for_{rank}.hostler", mesh=mesh).weights["w"]
try:
    np.asarray(w)
except hl.DeviceError as error:
    print(error)
assert (np.asarray(hl.device_put(w, mesh)).ravel() == np.arange(w.size)).all()
assert "jax" not in sys.modules
"""


@pytest.mark.parametrize("count", [2, 4])
def test_processes_match_one_device_and_read_only_their_own_weights(count, start, tmp_path):
    w = np.arange(2**19, dtype=np.float32).reshape(-1, 64)
    hl.export(lambda x: w @ x, "f32[64]", weight_shardings={"w": hl.P("data")}).save(
        tmp_path / "m.hostler"
    )
    for rank in range(count):
        # A process that read the rows of another would find them damaged.
        data = bytearray((tmp_path / "m.hostler").read_bytes())
        for other in set(range(count)) - {rank}:
            data[data.index(w[(2 * other + 1) * len(w) // (2 * count)].tobytes())] ^= 1
        (tmp_path / f"whole_for_{rank}.hostler").write_bytes(data)
    host, port = free_address().split(":")
    launcher = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": str(count)}
    outputs = finish([start("-c", GRADIENTS, RANK=str(i), **launcher) for i in range(count)])
    errors = [float(text) for text in re.findall(r"error (\S+)", outputs[0])]
    print(f"the largest relative error is {max(errors):.1e}")
    assert len(errors) == 3 * 10 and all(error < 1e-5 for error in errors)
    assert all("are in other processes" in output for output in outputs)


def joining(address, rank, then="", **limits):
    call = f"hl.distributed.initialize({address!r}, 2, {rank}, **{limits})"
    return "-c", f"import time, hostler as hl; {call}; {then}"


def test_a_peer_that_never_arrives_is_an_error(start):
    for process in [start(*joining(free_address(), rank, timeout=1)) for rank in (0, 1)]:
        _, message = process.communicate(timeout=30)
        assert process.returncode == 1
        assert re.search(r"DeviceError: the 2 processes did not all reach \S+ within 1 s", message)


@pytest.mark.parametrize("victim", [0, 1])
def test_an_idle_process_stops_when_its_peer_is_killed(victim, start):
    address, idle = free_address(), "print('joined', flush=True); time.sleep(300)"
    pair = [start(*joining(address, rank, idle, heartbeat_timeout=3)) for rank in (0, 1)]
    assert [process.stdout.readline() for process in pair] == ["joined\n"] * 2
    if sys.platform == "linux":
        # 127.0.0.1 as the kernel lists it, alone and within IPv6. State 0A is listening.
        tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
        listed = "".join(table.read_text() for table in tables if table.exists())
        port = f"{int(address.split(':')[1]):04X}"
        hosts = set(re.findall(rf"(\w+):{port} \w+:0000 0A", listed))
        assert hosts and hosts <= {"0100007F", "0000000000000000FFFF00000100007F"}
    pair[victim].kill()
    killed = time.monotonic()
    _, message = pair[1 - victim].communicate(timeout=60)
    assert pair[1 - victim].returncode != 0 and time.monotonic() - killed < 20
    assert "Terminating process" in message


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(hl.DeviceError, match=f"cannot listen on {address}"):
            distributed._addresses(address, listens=True)


@pytest.mark.parametrize(
    ("variables", "role"),
    [
        ("MASTER_ADDR=a MASTER_PORT=7 WORLD_SIZE=4 RANK=3 LOCAL_RANK=1", ("a:7", 4, 3, 1)),
        ("MASTER_ADDR=::1 MASTER_PORT=7 TORCHELASTIC_USE_AGENT_STORE=True", ("[::1]:8",)),
        (
            "SLURM_STEP_NODELIST=n[03-06,09],m SLURM_JOB_ID=31234 SLURM_NTASKS=8 SLURM_PROCID=5",
            ("n03:21234", 8, 5),
        ),
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", (None, 4, 0, None, False)),
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", (None, 4, 0, None, True)),
        ("SLURM_PROCID=0 SLURM_NNODES=2", (None, None, 0, None, True)),
        ("", ()),
    ],
)
def test_launchers_variables_are_read(variables, role):
    given = dict(pair.split("=") for pair in variables.split())
    assert distributed._from_launcher(given) == distributed._Role(*role)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1", 2, 0), "host:port"),
        (("127.0.0.1:70000", 2, 0), "host:port"),
        (("127.0.0.1", 2, 2), "process_id is a whole number from 0 to 1"),
        (("127.0.0.1", 0, 0), "process_count"),
        ((None, 2, 0), "needs address"),
    ],
)
def test_bad_arguments_are_named(arguments, message, monkeypatch):
    monkeypatch.setattr(distributed.devices, "any_started", lambda: False)
    monkeypatch.setattr(distributed, "_from_launcher", lambda _: distributed._Role())
    with pytest.raises(hl.ArgumentError, match=message):
        hl.distributed.initialize(*arguments)


def test_initialize_comes_before_any_device():
    hl.devices()
    with pytest.raises(hl.DeviceError, match="before any array or device"):
        hl.distributed.initialize(free_address(), 1, 0)


SAVING_JOB = """
import os, sys, time
import numpy as np, hostler as hl

address, rank, first = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
hl.distributed.initialize(address, 2, rank, local_address="127.0.0.1")
rows = hl.NamedSharding(hl.make_mesh(2, "data"), hl.P("data"))
for number in range(first, first + 60):
    x = hl.make_array_from_callback((2, 500), rows, lambda _: np.full((1, 500), number))
    hl.save_checkpoint("run", x)
    print("read", np.unique(hl.load_checkpoint("run", rows).addressable_shards[0].data))
    if number == first:
        # Neither job goes on before the other has started.
        open(f"ready{first}", "w").close()
        while not all(map(os.path.exists, ["ready100", "ready200"])):
            time.sleep(0.01)
"""


def test_two_jobs_share_a_folder_and_each_reads_one_checkpoint_in_all_its_processes(start):
    jobs = [(free_address(), first) for first in (100, 200)]
    outputs = finish([start("-c", SAVING_JOB, a, i, first) for a, first in jobs for i in (0, 1)])
    reads = [re.findall(r"read \[(\d+)\]", output) for output in outputs]
    assert len(reads[0]) == len(reads[2]) == 60 and reads[0] == reads[1] and reads[2] == reads[3]


SLOW_TO_ASK = """
import sys, time, hostler as hl
from hostler.runtime import distributed

class Slow:
    def __getattr__(self, name):
        time.sleep(name == "blocking_key_value_get")
        return getattr(client, name)

hl.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), local_address="127.0.0.1")
client = distributed._cluster.client
if hl.distributed.process_index():
    distributed._cluster = distributed._cluster._replace(client=Slow())
hl.save_checkpoint("run", 5)
"""


def test_a_save_succeeds_everywhere_when_process_0_exits_right_after_it(start, tmp_path):
    address = free_address()
    finish([start("-c", SLOW_TO_ASK, address, rank) for rank in (0, 1)])
    assert hl.load_checkpoint(tmp_path / "run") == 5


@pytest.fixture
def debian_hosts(monkeypatch):
    """The name "node1" is 127.0.1.1, as in Debian's /etc/hosts. Gives what would be bound."""
    bound = []
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.1.1", 7400))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    monkeypatch.setattr(socket, "create_server", lambda at, **_: bound.append(at) or io.BytesIO())
    return bound


def test_a_coordinator_whose_name_is_loopback_can_be_reached_from_other_machines(debian_hosts):
    _, listening, own = distributed._addresses("node1:7400", True, several_machines=True)
    assert (listening, debian_hosts) == ("0.0.0.0:7400", [("0.0.0.0", 7400)])
    # As the processes report the coordinator's address: its own machine's first.
    outside = distributed._not_loopback(["127.0.1.1", "192.0.2.7"])
    assert distributed._not_loopback([own, outside]) == "192.0.2.7"


def test_with_no_launcher_such_a_coordinator_stays_on_loopback_and_warns(debian_hosts):
    with pytest.warns(UserWarning, match="node1 is 127.0.1.1 here"):
        assert distributed._addresses("node1:7400", True)[1] == "127.0.1.1:7400"


@pytest.mark.parametrize(("visible", "chosen"), [(1, 0), (4, 3)])
def test_a_rank_takes_a_gpu_that_it_can_see(start, visible, chosen):
    code = f"""
import hostler as hl
from hostler.runtime import cuda, devices
cuda.visible_count = lambda: {visible}
def client(visible_devices, **_):
    print(visible_devices)
    raise hl.DeviceError("a stand-in")
devices._CLIENTS["gpu"], cuda.gpu_is_present = client, lambda: False
hl.distributed.initialize()
"""
    host, port = free_address().split(":")
    slurm = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "3", "SLURM_NNODES": "2"}
    (printed,) = finish([start("-c", code, MASTER_ADDR=host, MASTER_PORT=port, **slurm)])
    assert printed.strip() == f"[{chosen}]"
