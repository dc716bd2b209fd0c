import gc
import os
import signal
from pathlib import Path

import pytest

import nnc
from tests.cuda import emulation
from tests.targets import CUDA, REFERENCE, native_targets

CUDA_TESTS = Path(__file__).parent / "cuda"


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="test the CUDA backend, and nothing else")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_report_header(config):
    if config.getoption("cuda"):
        return "CUDA: " + ("emulated on the host" if emulation.is_active() else "on a GPU")
    return None


def pytest_collection_modifyitems(config, items):
    def is_for_cuda(item):
        return CUDA_TESTS in item.path.parents

    if not config.getoption("slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip("slow: pass --slow"))
    if not config.getoption("cuda"):
        reason = "needs nvcc, g++ and cuBLAS: `make test-cuda` installs and runs them"
        for item in filter(is_for_cuda, items):
            item.add_marker(pytest.mark.skip(reason))
        return
    chosen = [item for item in items if is_for_cuda(item) or "target" in item.fixturenames]
    if emulation.is_active():
        chosen = [item for item in chosen if not item.get_closest_marker("large")]
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


def pytest_collection_finish():
    gc.freeze()  # or each full collection spends a second on the tests themselves


def pytest_configure(config):
    # A shell's background jobs start with Ctrl-C ignored, and would pass that on to children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if emulation.is_active():
        emulation.install(os.environ[emulation.VARIABLE])
    config.addinivalue_line("markers", "large: too much work for an emulated device")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    config.addinivalue_line("markers", "native: `target` leaves out the reference backend")
    config.addinivalue_line("markers", "one_isa: `target` has each backend's default ISA only")


# Last, so that a test visits all targets in a row, while its expected values are still cached.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        markers = {marker.name for marker in metafunc.definition.iter_markers()}
        targets = [] if "native" in markers else [REFERENCE]
        targets += native_targets(every_isa="one_isa" not in markers)
        targets = [CUDA] if metafunc.config.getoption("cuda") else targets
        metafunc.parametrize("target", targets, indirect=True, ids=lambda target: target.backend)


@pytest.fixture
def target(request):
    """Each backend, instruction set and device of this machine in turn."""
    return request.param


@pytest.fixture
def set_threads():
    """`nnc.set_num_threads`, undone after the test."""
    before = nnc.get_num_threads()
    yield nnc.set_num_threads
    nnc.set_num_threads(before)
