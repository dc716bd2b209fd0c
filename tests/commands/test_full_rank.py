"""Lowerings add axes of their own, which must fit when a tensor already has all 8."""

import pytest

from nnc import cmd
from tests.commands.placement import STYLES, check_on_views
from tests.commands.trial import draw
from tests.samples.record import Case, Operand

FULL = (2,) * 8
# Every other axis, so that none of them merge.
ODD, EVEN = (1, 2) * 4, (2, 1) * 4


def indices(shape, dtype="int64"):
    return Operand(shape, lambda rng, shape, _: rng.uniform(0, 2, shape), dtype)


CASES = [
    Case(cmd.ewprod(), ODD, EVEN, FULL),
    Case(cmd.cmul(), (*EVEN[:-1], 2), ODD),
    Case(cmd.where(), indices(ODD, "bool"), FULL, EVEN),
    Case(cmd.concat(3), FULL, FULL),
    Case(cmd.flip([0, 2, 4, 7]), FULL),
    Case(cmd.permute([7, 5, 3, 1, 6, 4, 2, 0]), FULL),
    Case(cmd.trilu(), FULL),
    Case(cmd.pad([[1, 0], [0, 0]] * 4, "reflect"), FULL),
    Case(cmd.one_hot(3, 2), indices(FULL[1:])),
    Case(cmd.compression_lssc(), FULL[1:]),
    Case(cmd.histogram(bins=3, min=-1, max=1), FULL, outputs=[Operand((6,), dtype="int64"), (4,)]),
    Case(cmd.index_select(3), FULL, indices((3,))),
    Case(cmd.index_select(), (2,), indices(FULL, "float32")),
    Case(cmd.gather_elements(4), FULL, indices(FULL)),
    Case(cmd.gather_nd(), FULL, indices((3, 1))),
    Case(cmd.gather_nd(7), FULL, indices((*FULL[1:], 1))),
    Case(cmd.scatter_elements(4, "mul"), FULL, indices(FULL), FULL),
    Case(cmd.scatter_nd(), FULL, indices((1,)), FULL[1:]),
    Case(cmd.gather_nd(), FULL, indices((0,))),
    Case(cmd.top_k(1, 3), FULL),
    Case(cmd.cumsum(3), FULL),
    Case(cmd.argmax(3), FULL),
    Case(cmd.reduce_logsumexp([0, 2, 4, 6]), FULL),
    Case(cmd.reduce_var([0, 2, 4, 6]), (3, 2) * 4),
    Case(cmd.log_softmax(3), FULL),
    Case(cmd.lrn(3), FULL),
    Case(cmd.layer_norm([1, 3, 5, 7]), FULL, FULL[:4], FULL[:4]),
    Case(cmd.layer_norm(), (*FULL[1:], 33), (33,), (33,)),
    Case(cmd.group_norm(2), (2, 4, *FULL[2:]), (4,), (4,)),
    Case(cmd.group_norm(2, 3), (2, 2, 2, 4, *FULL[4:]), (4,), (4,)),
    Case(cmd.gemm(), (*ODD[2:], 2, 3), (*EVEN[2:], 3, 2), ODD),
]


@pytest.mark.one_isa
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.command.name)
def test_full_rank(case, target):
    trial = draw(case, "float32")
    for each in [trial, trial.backward()] if case.command.backward_reads else [trial]:
        check_on_views(each, target, *STYLES)
