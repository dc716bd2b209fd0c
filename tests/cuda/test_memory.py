"""Device tensors: making, copying, sharing and reusing them."""

import gc
import pickle

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cuda import memory
from nnc.core.dtypes import EVERY_DTYPE
from tests.core.test_interop import IS_COPIED, flags_of
from tests.cuda import emulation
from tests.cuda.process import emulated_only, gpu_only, printed
from tests.targets import CUDA, read

VALUES = np.arange(2 * 40 * 33).reshape(2, 40, 33) % 101


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_views_travel_both_ways(dtype):
    array = VALUES.astype(dtype.numpy)
    there = CUDA.tensor(array)
    assert (there.device, there.dtype) == ("cuda:0", dtype)
    np.testing.assert_array_equal(read(there.permute(0, 2, 1)), array.transpose(0, 2, 1))
    np.testing.assert_array_equal(read(there[1, ::-3, 5:]), array[1, ::-3, 5:])
    np.testing.assert_array_equal(read(nnc.from_numpy(array.T).to("cuda")), array.T)
    assert read(there[:, :0]).shape == (2, 0, 33)


def test_creation():
    columns = nnc.tensor(VALUES, device="cuda", order="F")
    assert columns.strides == (1, 2, 80)
    assert columns.tolist() == VALUES.tolist()
    assert nnc.full((2, 2), 2**62 + 1, "int64", "cuda").tolist() == [[2**62 + 1] * 2] * 2
    assert nnc.zeros((), device="cuda").item() == 0
    assert "device='cuda:0'" in repr(columns)
    assert columns.to("cuda") is columns
    again = pickle.loads(pickle.dumps(columns))
    assert (again.device, again.tolist()) == ("cuda:0", VALUES.tolist())


def test_one_transfer_may_go_both_ways_and_reads_first():
    here, there = nnc.tensor([1.0, 2, 3, 4]), CUDA.tensor([5.0, 6, 7, 8])
    nnc.cmd_exec(cmd.data_transfer(), [here[::2], there[::-1]], [there[1:3], here])
    assert (here.tolist(), there.tolist()) == ([8, 7, 6, 5], [5, 1, 3, 8])


def test_a_second_device():
    if "cuda:1" not in nnc.devices():
        pytest.skip("needs two GPUs")
    first = CUDA.tensor(VALUES[0], "float32")
    second = first.permute(1, 0).to("cuda:1")
    product = cmd.gemm(transpose_b=True)(second, second)
    assert product.device == "cuda:1"
    np.testing.assert_array_equal(read(product), VALUES[0].T @ VALUES[0])
    with pytest.raises(nnc.DeviceError, match="a on cuda:0, b on cuda:1"):
        cmd.gemm()(first, second)
    with pytest.raises(nnc.DeviceError, match="the stream is on cuda:0"):
        cmd.relu()(second, stream=nnc.Stream("cuda:0"))


def test_work_on_a_second_device_takes_no_context_on_the_first():
    if "cuda:1" not in nnc.devices():
        pytest.skip("needs two GPUs")
    code = """
        import ctypes
        from nnc.backends.cuda import installation

        cmd.relu()(nnc.zeros(3, device="cuda:1")).to("cpu")
        driver, flags, active = ctypes.CDLL(installation.DRIVER), ctypes.c_uint(), ctypes.c_int()
        for device in (0, 1):
            driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            print(active.value)
        driver.cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        print(context.value)
    """
    assert printed(code).split() == ["0", "1", "None"]


def test_freed_blocks_are_reused_but_live_ones_never():
    block = nnc.empty(12345, device="cuda")
    address, view = block.address, block[5:]
    del block
    other = nnc.empty(12345, device="cuda")
    assert other.address != address
    del view
    assert nnc.empty(12345, device="cuda").address == address


@pytest.mark.parametrize("nbytes", [0, 1, 512, 513, 10**6, 2**30, 2**30 + 1])
def test_size_classes_waste_little(nbytes):
    assert max(nbytes, 1) <= emulation.SIZE_CLASS(nbytes) <= nbytes + max(nbytes // 8, 512)


@emulated_only
def test_the_cache_gives_way_when_memory_is_short():
    for megabytes in (600, 610):  # of the emulator's 1024
        assert nnc.empty(megabytes << 18, device="cuda").nbytes == megabytes << 20
    nnc.release_memory()


class Foreign:
    """Passes a tensor on as another library's would."""

    def __init__(self, tensor):
        self.__dlpack_device__ = tensor.__dlpack_device__
        self.tensor = tensor

    def __dlpack__(self, **options):
        self.options = options
        return self.tensor.__dlpack__(**options)


def test_dlpack_shares_device_memory_after_queued_work():
    x, stream = CUDA.tensor([[-1.0, 2], [3, -4]]), nnc.Stream()
    foreign = Foreign(cmd.relu()(x, stream=stream).permute(1, 0))
    signal = stream.signal()
    shared = nnc.from_dlpack(foreign)
    assert signal.done
    assert foreign.options["stream"] == 1
    assert foreign.__dlpack_device__() == (2, 0)
    assert (shared.device, shared.address) == ("cuda:0", foreign.tensor.address)
    del foreign
    gc.collect()
    assert shared.tolist() == [[0, 3], [2, 0]]


@pytest.mark.parametrize("source", ["whole", "view", "copy", "imported"])
@pytest.mark.parametrize("stream", [None, -1])
def test_an_exported_block_is_not_reused_before_its_consumer_has_finished(source, stream):
    theirs, ours, result = nnc.Stream(), nnc.Stream(), nnc.empty(4321, device="cuda")
    nnc.release_memory()
    x = nnc.full(4321, 3, device="cuda")
    if source in ("view", "imported"):
        x = x[::-1] if source == "view" else nnc.from_dlpack(Foreign(x))
    producer = Foreign(x)
    producer.__dlpack__ = lambda x=x, **_: x.__dlpack__(stream=stream, copy=source == "copy")
    shared = nnc.from_dlpack(producer)
    # Unlike our streams, another library's do not keep their operands alive.
    unowned = nnc.Tensor.borrow(shared.address, shared.layout, "cuda:0", None, False)
    nnc.cmd_exec(cmd.relu(), [unowned], [result], stream=theirs)
    block = shared.address - shared.offset * 4
    del x, producer, shared
    again = [nnc.empty(4321, device="cuda") for _ in range(3)]
    with ours:
        for each in again:
            nnc.cmd_exec(cmd.set(9), [], [each], stream=ours)
    assert set(result.tolist()) == {3}
    assert source == "imported" or block in [each.address for each in again]


def test_only_an_export_makes_reuse_wait(monkeypatch):
    nnc.release_memory()
    waits, synchronize = [], memory.synchronize
    monkeypatch.setattr(memory, "synchronize", lambda device: waits.append(synchronize(device)))
    address = nnc.empty(4322, device="cuda").address
    assert (nnc.empty(4322, device="cuda").address, len(waits)) == (address, 0)
    nnc.empty(4322, device="cuda").__dlpack__(stream=-1)
    assert not waits
    assert [nnc.empty(4322, device="cuda").address for _ in range(2)] == [address] * 2
    assert len(waits) == 1


def test_dlpack_copies_to_the_host_on_request():
    x = CUDA.tensor([[1.0, 2], [3, 4]]).permute(1, 0)
    for copy in (None, True):
        capsule = x.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=copy)
        assert flags_of(capsule) == IS_COPIED
        producer = Foreign(nnc.zeros(1))
        producer.__dlpack__ = lambda capsule=capsule, **_: capsule
        here = nnc.from_dlpack(producer)
        assert (here.device, here.tolist()) == ("cpu", [[1, 3], [2, 4]])
    with pytest.raises(BufferError, match="is on cuda:0"):
        x.__dlpack__(dl_device=(1, 0), copy=False)


@gpu_only
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_dlpack_with_a_peer(name):
    peer = pytest.importorskip(name)
    ours = CUDA.tensor([[-1.0, 2], [3, -4]])
    theirs = peer.from_dlpack(ours)
    theirs *= -1
    assert ours.tolist() == [[1, -2], [-3, 4]]
    back = nnc.from_dlpack((theirs * 2).T)
    assert (back.device, back.strides) == ("cuda:0", (1, 2))
    assert cmd.relu()(back).tolist() == [[2, 0], [0, 8]]
