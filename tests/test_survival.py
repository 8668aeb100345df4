import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, records, run
from survival import arguments, finish, kill_and_rerun, start, wait_for
from tiny_teacher import write_tiny_teacher

import run_adda
import run_holdout
import run_internal
import run_xai

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds and signals processes as Linux does")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Ranks have fewer threads than a lone process, which changes rounding. With one each, not a bit may differ."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("MKL_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("PYTHONPATH", str(ROOT))
        yield
    torch.set_num_threads(threads)


def prepare(script, root):
    """The command of a small job, and the records of an undisturbed run."""
    command = arguments(script.__name__, root / "data")
    run(script.main, *command[1:], "--out", root / "clean")
    return [str(ROOT / "tests/shortcuts.py"), *command], records(root / "clean")


@pytest.fixture(scope="module", params=[run_xai, run_adda], ids=lambda script: script.__name__)
def job(request, tmp_path_factory, one_thread, shortcuts):
    return request.param, *prepare(request.param, tmp_path_factory.mktemp("job"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launchers(nodes):
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nnodes {nodes}"
    return [
        [sys.executable, *f"{torchrun} --nproc-per-node {2 // nodes} --node-rank {i}".split()] for i in range(nodes)
    ]


def test_a_killed_run_ends_with_the_same_records(job, tmp_path):
    script, command, expected = job
    after = "xai/maps/*.npz" if script is run_xai else "adda/models/*.progress"
    assert kill_and_rerun(command, tmp_path, expected, after)["killed"]


def test_two_ranks_end_when_one_dies_and_a_rerun_gives_the_same_records(job, tmp_path):
    """Killed as two nodes, where torchrun cannot stop the other rank itself; run again as one node or as two."""
    script, command, expected = job
    nodes = [start(command, tmp_path, launcher) for launcher in launchers(2)]
    try:
        wait_for(tmp_path, "*/split.csv", nodes[0])
        os.kill(int(subprocess.check_output(["pgrep", "-P", str(nodes[1].pid)])), signal.SIGKILL)
        nodes[0].communicate(timeout=120)
    finally:
        for node in nodes:
            node.terminate()
            node.communicate()
    assert nodes[0].returncode != 0 and not (tmp_path / "report.html").exists()
    for process in [start(command, tmp_path, launcher) for launcher in launchers(1 if script is run_xai else 2)]:
        finish(process)
    assert records(tmp_path) == expected


@pytest.mark.parametrize("script", [run_internal, run_holdout], ids=lambda script: script.__name__)
def test_two_ranks_share_the_fits_and_write_the_same_records(shortcuts, script, tmp_path):
    command, expected = prepare(script, tmp_path)
    output = finish(start(command, tmp_path / "ranks", *launchers(1)))
    assert "seed1, epoch" in output and "seed2, epoch" not in output  # only the first rank speaks
    assert records(tmp_path / "ranks") == expected


def test_two_ranks_share_the_embedding_of_a_teacher_which_may_be_clip(shortcuts, tmp_path):
    teacher = write_tiny_teacher(tmp_path / "teacher", "CLIP")
    command = arguments("run_adda", tmp_path / "data")
    command += ["--teacher", str(teacher), "--select", "label-free", "--methods", "auto"]
    run(run_adda.main, *command[1:], "--out", tmp_path / "clean")
    finish(start([str(ROOT / "tests/shortcuts.py"), *command], tmp_path / "ranks", *launchers(1)))
    assert list(tmp_path.glob("ranks/cache/teacher-*/*.npz"))
    assert records(tmp_path / "ranks") == records(tmp_path / "clean")


JOIN = """
import sys
from datetime import timedelta
from weather.cli.process import as_command
from weather.runs import ranks

ranks.SILENCE = timedelta(seconds=float(sys.argv[1]))
with as_command(), ranks.joined():
    ranks.wait()
"""
JOIN_AND_DIE = "import os, torch; torch.distributed.init_process_group('gloo'); os._exit(1)"


def outcomes_of_ranks(programs, silence):
    """Each rank's exit code and output, in a job of two."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", program, str(silence)], env=os.environ | job | {"RANK": rank}, **pipes)
        for rank, program in programs.items()
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_rank_stops_when_the_other_never_joins(rank):
    [(code, output)] = outcomes_of_ranks({rank: JOIN}, silence=0.5)
    assert code == 2 and "Not every rank joined" in output and "Traceback" not in output


def test_a_rank_stops_when_the_other_dies_just_after_joining():
    (code, output), _ = outcomes_of_ranks({"0": JOIN, "1": JOIN_AND_DIE}, silence=60)
    assert code != 0 and ("another rank has ended" in output or "Not every rank joined" in output)


def test_ctrl_c_while_torch_loads_leaves_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("raise KeyboardInterrupt")
    process = start([ROOT / "run_xai.py"], tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    [line] = process.communicate()[0].strip().splitlines()
    assert "Run the same command again" in line and process.returncode == 130
