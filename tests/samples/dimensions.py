from nnc import cmd
from nnc.core.dtypes import INDICES
from tests.samples.record import Case, exact, samples

samples(
    cmd.dimension,
    small=[Case(cmd.dimension(name), ()) for name in ("n", "kept")],
    edges=[Case(cmd.dimension("kept_boxes"), ())],
    refused=[(Case(cmd.dimension("n"), ()), "x must be int32 or int64")],
    dtypes=INDICES,
    magnitudes=exact,
)
