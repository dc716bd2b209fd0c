from nnc import cmd
from nnc.commands.geometry.windows import join
from tests.samples.record import (
    Case,
    Operand,
    around,
    exact,
    few_values,
    noise,
    samples,
    sum_of_terms,
)

# Batch, channels, image, parameters.
SMALL = [
    (1, 1, (1,), {"kernel": 1}),
    (2, 3, (9,), {"kernel": 3, "stride": 2, "padding": [[2, 1]]}),
    (2, 3, (7, 6), {"kernel": 2}),
    (1, 2, (5, 6), {"kernel": 3, "stride": 1, "padding": "same"}),
    (1, 2, (6, 5), {"kernel": [3, 2], "stride": 2, "padding": 1, "ceil_mode": True}),
    (1, 2, (8, 7), {"kernel": 2, "stride": 3, "ceil_mode": True}),
    (1, 2, (2, 3), {"kernel": 5, "stride": 1, "padding": 4}),
    (2, 2, (4, 5, 3), {"kernel": [2, 3, 2], "stride": [1, 2, 1], "padding": [1, 0, [0, 1]]}),
    (
        1,
        2,
        (7, 8),
        {
            "kernel": [2, 3],
            "stride": [2, 1],
            "dilation": [3, 2],
            "padding": [2, 1],
            "ceil_mode": True,
        },
    ),
    (0, 2, (4, 4), {"kernel": 2}),
    (2, 0, (4,), {"kernel": 2}),
]
EDGES = [
    *((1, c, (7, 9), {"kernel": 3, "stride": 2, "padding": 1}) for c in [*around(8, 16), 67, 1031]),
    (2, 3, (37, 67), {"kernel": 2, "ceil_mode": True}),
    (1, 2, (2053,), {"kernel": 5, "stride": 1, "padding": 2}),
    (1, 17, (9, 8, 11), {"kernel": 2, "stride": 1, "dilation": 2, "padding": "same"}),
    (3, 35, (7, 7), {"kernel": 7}),
    (2, 17, (9, 10, 11), {"kernel": 3, "stride": 2, "padding": 1}),
]
LARGE = [(2, 33, (113, 115), {"kernel": 3, "stride": 2, "padding": 1})]


def cases(declaration, rows, draw=noise, **further):
    return [
        Case(
            declaration(layout=layout, **params, **further),
            Operand(join(layout, batch, channels, image), draw),
            smooth=draw is noise,
        )
        for batch, channels, image, params in rows
        for layout in ("nchw", "nhwc")
    ]


def family(declaration, small, edges, magnitudes):
    samples(
        declaration,
        small=cases(declaration, SMALL) + small,
        edges=cases(declaration, EDGES) + edges,
        large=cases(declaration, LARGE),
        refused=[
            (Case(declaration(2), (4, 4)), "1 to 3 spatial axes"),
            (Case(declaration(5), (1, 1, 4)), "window of 5 does not fit"),
            (Case(declaration(2, padding=2), (1, 1, 4)), "smaller than the kernel"),
            (Case(declaration([2, 2]), (1, 1, 4)), "kernel must have one entry"),
            (Case(declaration(2, padding=1), (1, 1, 0)), "empty spatial axis"),
        ],
        magnitudes=magnitudes,
    )


def picked_then_summed(trial):
    return trial.absolute("dy").expected if trial.command.is_backward else exact(trial)


family(
    cmd.max_pool,
    small=cases(cmd.max_pool, SMALL[3:8:2], few_values),
    edges=cases(cmd.max_pool, EDGES[-1:], few_values),
    magnitudes=picked_then_summed,
)
family(
    cmd.average_pool,
    small=cases(cmd.average_pool, SMALL[3:9], count_include_pad=False),
    edges=cases(cmd.average_pool, EDGES[-1:], count_include_pad=False),
    magnitudes=sum_of_terms,
)
samples(
    cmd.argmax_pool,
    small=[
        *cases(cmd.argmax_pool, SMALL[6:], few_values),
        Case(cmd.argmax_pool(2, padding=[[1, 2]], dilation=3), (1, 2, 1)),
    ],
    edges=cases(cmd.argmax_pool, EDGES[-1:]),
    magnitudes=exact,
)
