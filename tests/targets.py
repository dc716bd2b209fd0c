"""The places where commands run: a backend, with its instruction set, on a device."""

import nnc.testing.sample_call
from nnc.backends import cpu
from nnc.testing.sample_call import read


class Target(nnc.testing.sample_call.Target):
    def compute(self, command, *arrays):
        """The first output of `command` on copies of `arrays`, as an array."""
        return read(self.execute(command, [self.tensor(array) for array in arrays])[0])

    def compile(self, graph, **options):
        return graph.compile(device=self.device, backend=self.backend, **options)


REFERENCE = Target("reference", "cpu")
CUDA = Target("cuda", "cuda:0")


def native_targets(*, every_isa):
    """The CPU's targets other than the reference."""
    names = [f"cpu:{isa}" for isa in cpu.available_isas()] if every_isa else ["cpu"]
    return [Target(name, "cpu") for name in names]
