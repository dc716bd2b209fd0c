"""Users' own scripts, under mpiexec."""

import sys

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import distributed
from nnc.backends.distributed import launchers
from nnc.cli import main
from tests.distributed.launch import launch, run_checks
from tests.promises.process import run_python

SCRIPT = """
import os, signal, sys, time
import nnc

def spoil(when):
    if when == {when!r} and os.environ["MPI_LOCALRANKID"] == "1":
        {fault}

spoil("before MPI starts")
g = nnc.Graph()
y = g.add(nnc.cmd.mul(), [g.input("x", ("batch",)), g.parameter("w", [1.0])])
loss = g.output("loss", g.add(nnc.cmd.reduce_mean(), [y]))
plan = g.minimize(loss, nnc.cmd.sgd(0.1), data_parallel=True).compile()
for step in range(3):
    spoil(step)
    plan.run({{"x": [1.0, 2.0]}})
print("finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_train_as_one_process_and_exchange_tensors(count):
    run_checks(count, "tests.distributed.checks", "cpu")


@pytest.mark.parametrize(
    ("when", "fault", "cause"),
    [
        ("before MPI starts", "raise OSError('no data')", "OSError: no data"),
        ("before MPI starts", "sys.exit(0)", "a rank has exited, but others wait for it"),
        (1, "raise OSError('no data')", "OSError: no data"),
        (1, "sys.exit(3)", "rank 1 has exited, but others wait for it to join a step"),
        (1, "sys.exit(0)", "rank 1 has exited"),
        (1, "os.kill(os.getpid(), signal.SIGKILL)", "Killed"),
    ],
)
def test_one_rank_ends_the_whole_job(when, fault, cause):
    status, printed, errors = launch(2, "-c", SCRIPT.format(when=when, fault=fault))
    assert status != 0
    assert cause in printed + errors
    assert "finished" not in printed


@pytest.mark.parametrize(
    ("when", "fault", "cause"),
    [
        (1, "time.sleep(1000)", "rank 0 has waited for the others for 1 s"),
        ("before MPI starts", "time.sleep(1000)", "have not all started MPI in 1 s"),
    ],
)
def test_no_rank_waits_past_the_limit(when, fault, cause):
    # A loaded machine may well take longer than the limit to start MPI.
    start = "from mpi4py import MPI\nimport nnc\nMPI.COMM_WORLD.Barrier()\n" * (when == 1)
    script = start + SCRIPT.format(when=when, fault=fault)
    status, _, errors = launch(2, "-c", script, NNC_MPI_TIMEOUT="1")
    assert status != 0
    assert cause in errors or (when == 1 and "rank 1 has waited" in errors)


def test_ranks_that_never_exchange_exit_when_they_like():
    script = "import os, time, nnc; time.sleep(int(os.environ['PMI_RANK'])); print('finished')"
    status, printed, errors = launch(2, "-c", script)
    assert (status, printed.count("finished"), errors) == (0, 2, "")


@pytest.mark.parametrize("variable", ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launch_without_the_extra_is_refused(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "4")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert main(["train", "unread.yaml"]) == 1
    assert "one of 4 processes" in (errors := capsys.readouterr().err)
    assert "pip install mpi4py mpich" in errors
    g = nnc.Graph()
    with pytest.raises(nnc.RankError, match="pip install mpi4py mpich"):
        g.minimize(g.parameter("w", 1.0), cmd.sgd(0.1), data_parallel=True)


def test_a_launcher_that_the_library_does_not_know_is_refused():
    pytest.importorskip("mpi4py")
    code = """
        import nnc
        try:
            nnc.rank()
        except nnc.RankError as error:
            print(error)
    """
    assert "started 4 processes, but MPI counts 1" in run_python(code, SLURM_STEP_NUM_TASKS="4")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("inherited", [{}, {"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}])
def test_a_launcher_that_states_no_size_is_recognised(count, inherited):
    script = """if True:
        import os, sys, numpy, nnc
        assert "mpi4py" not in sys.modules
        total = nnc.cmd.comm_allreduce()(numpy.ones(1)).item()
        os.write(1, f"{nnc.rank()}/{nnc.rank_count()}={total} ".encode())
    """
    status, printed, errors = launch(count, "-c", script, options=["-pmi-port"], **inherited)
    assert (status, errors) == (0, "")
    assert sorted(printed.split()) == [f"{rank}/{count}={count}.0" for rank in range(count)]


@pytest.mark.parametrize("when", ["before MPI starts", 1])
def test_one_rank_ends_a_job_of_unstated_size(when):
    script = SCRIPT.format(when=when, fault="raise OSError('no data')")
    status, printed, errors = launch(2, "-c", script, options=["-pmi-port"])
    assert status != 0
    assert "OSError: no data" in errors
    assert "finished" not in printed


@pytest.mark.parametrize(
    ("variables", "size"),
    [
        ("PMI_PORT=host:1 PMI_ID=0", None),
        ("PMI_FD=9 PMI_RANK=0", None),
        ("PMIX_RANK=0 PMIX_NAMESPACE=prterun-host-1@1", None),
        ("PMIX_RANK=0 PMIX_NAMESPACE=prterun-host-1@1 SLURM_STEP_NUM_TASKS=1", None),
        ("PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", None),
        ("PALS_RANKID=0", None),
        ("ALPS_APP_PE=0", None),
        ("PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0 SLURM_STEP_NUM_TASKS=1", 1),
        ("PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0 SLURM_STEP_NUM_TASKS=3", 3),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=2", 4),
        ("PMI_FD=9 PMI_RANK=0 PMI_SIZE=1", 1),
        ("MV2_COMM_WORLD_SIZE=4", 4),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", 1),
        ("PMIX_MCA_gds=hash OMPI_MCA_btl=self PMI_RANK=", 1),
    ],
)
def test_what_a_launcher_has_announced(variables, size, monkeypatch):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert launchers.announced_size() == size


@pytest.mark.parametrize(
    ("variable", "value", "start", "cause"),
    [
        ("PMIX_RANK", "0", "", "built without PMIx"),
        ("PMI_RANK", "0", "sys.modules['mpi4py'] = None", "pip install mpi4py mpich"),
        ("PALS_RANKID", "0", "", "MPI counts 1 and has not heard from it"),
        ("PALS_RANKID", "1", "", "MPI counts 1 and has not heard from it"),
    ],
)
def test_a_launcher_that_cannot_be_asked_its_size_is_refused(variable, value, start, cause):
    pytest.importorskip("mpi4py")
    code = f"""
        import sys, nnc
        {start}
        try:
            nnc.rank_count()
        except nnc.RankError as error:
            print(error)
    """
    printed = run_python(code, **{variable: value})
    assert cause in printed
    assert f"{variable}={value}" in printed


def test_a_batch_script_is_a_lone_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert (distributed.world_size(), nnc.rank(), nnc.rank_count()) == (1, 0, 1)


def test_a_lone_process_trains_without_mpi():
    printed = run_python("""
        import sys
        import nnc

        g = nnc.Graph()
        loss = g.output("loss", g.add(nnc.cmd.comm_allreduce(), [g.parameter("w", 1.0)]))
        g.minimize(loss, nnc.cmd.sgd(rate=0.25), data_parallel=True).compile().run()
        loaded = {"mpi4py", "nnc.backends.distributed.mpi"} & set(sys.modules)
        print(g.parameters["w"].item(), loaded)
    """)
    assert printed == "0.75 set()"
    with pytest.raises(nnc.ParameterError, match="root must be below the number of ranks, 1"):
        cmd.comm_broadcast(root=1)(np.ones(2))


def test_threads_that_were_asked_for_are_not_divided():
    printed = run_python("""
        import nnc
        from nnc.backends import threads

        threads.usable_cores = lambda: 8
        counts = [nnc.get_num_threads()]
        threads.share_cores(3)
        counts.append(nnc.get_num_threads())
        nnc.set_num_threads(5)
        threads.share_cores(3)
        print(*counts, nnc.get_num_threads())
    """)
    assert printed == "8 2 5"
