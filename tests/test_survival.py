import os
import random
import signal
import socket
import subprocess
import sys

import pytest
from conftest import ROOT
from survival import arguments, clean_run, finish, kill_and_rerun, records, start, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds and signals processes as Linux does")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Ranks have fewer threads than a lone process, which changes rounding. With one each, not a bit may differ."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("MKL_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="module", params=["run_xai", "run_adda"])
def job(request, tmp_path_factory, one_thread):
    root = tmp_path_factory.mktemp(request.param)
    command = arguments(request.param, root / "data")
    return request.param, command, *clean_run(command, root / "clean")


def launchers(nodes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port} --nnodes {nodes}"
    return [
        [sys.executable, *f"{torchrun} --nproc-per-node {2 // nodes} --node-rank {i}".split()] for i in range(nodes)
    ]


def test_a_killed_run_ends_with_the_same_records(job, tmp_path):
    script, command, expected, duration = job
    assert kill_and_rerun(command, tmp_path, random.Random(script).uniform(0.2, 0.7) * duration, expected)["killed"]


def test_two_ranks_end_when_one_dies_and_a_rerun_gives_the_same_records(job, tmp_path):
    """Killed as two nodes, where torchrun cannot stop the other rank itself; run again as one node or as two."""
    script, command, expected, _ = job
    nodes = [start(command, tmp_path, launcher) for launcher in launchers(2)]
    try:
        wait_for(tmp_path / ("internal" if script == "run_xai" else "adda") / "models", nodes[0])
        os.kill(int(subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)])), signal.SIGKILL)
        nodes[0].communicate(timeout=30)
    finally:
        for node in nodes:
            node.terminate()
            node.communicate()
    assert nodes[0].returncode != 0 and not (tmp_path / "report.html").exists()
    for process in [start(command, tmp_path, launcher) for launcher in launchers(1 if script == "run_xai" else 2)]:
        finish(process)
    assert records(tmp_path) == expected


@pytest.mark.parametrize("script", ["run_internal", "run_holdout"])
def test_two_ranks_share_the_fits_and_write_the_same_records(script, tmp_path):
    command = arguments(script, tmp_path / "data")
    output = finish(start(command, tmp_path / "ranks", *launchers(1)))
    assert "seed1, epoch" in output and "seed2, epoch" not in output  # only the first rank speaks
    assert records(tmp_path / "ranks") == clean_run(command, tmp_path / "alone")[0]


def test_ctrl_c_while_torch_loads_leaves_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("raise KeyboardInterrupt")
    process = start([ROOT / "run_xai.py"], tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    [line] = process.communicate()[0].strip().splitlines()
    assert "Run the same command again" in line and process.returncode == -signal.SIGINT
