from tests.distributed.launch import run_checks


def test_ranks_exchange_through_host_memory():
    run_checks(2, "tests.distributed.checks", "cuda")
