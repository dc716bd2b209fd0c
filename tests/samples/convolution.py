import itertools

from nnc import cmd
from nnc.commands.geometry.windows import join
from tests.samples.record import Case, around, samples, sum_of_terms

# Batch, input and output channels, image, kernel, parameters.
SMALL = [
    (1, 1, 1, (1,), (1,), {}),
    (2, 3, 4, (9,), (3,), {"stride": 2, "padding": [[1, 2]]}),
    (2, 4, 6, (8,), (2,), {"dilation": 3, "groups": 2}),
    (2, 3, 3, (5, 5), (1, 1), {}),
    (1, 3, 5, (6, 5), (1, 1), {"stride": 2}),
    (2, 3, 3, (5, 6), (3, 3), {"padding": "same"}),
    (1, 2, 3, (7, 6), (4, 3), {"padding": "same", "stride": [2, 3]}),
    (2, 2, 3, (6, 7), (2, 3), {"stride": [3, 2], "dilation": [2, 2], "padding": [1, [0, 2]]}),
    (1, 2, 2, (7, 8), (2, 2), {"padding": 3}),
    (2, 4, 4, (5, 6), (3, 3), {"groups": 4, "padding": 1}),
    (1, 3, 6, (5, 6), (3, 2), {"groups": 3, "stride": 2}),
    (2, 4, 2, (4, 3, 5), (2, 3, 2), {"groups": 2, "padding": 1, "stride": [1, 2, 2]}),
    (1, 2, 2, (9, 8), (8, 7), {"stride": [7, 6], "padding": [3, [0, 4]]}),
    (0, 2, 3, (4, 4), (3, 3), {}),
    (2, 0, 3, (4, 4), (3, 3), {}),
    (2, 2, 0, (4,), (3,), {}),
]
EDGES = [
    # Channels around each width of tile, and rows around its height.
    *(
        (1, 5, width, (3, row), (3, 3), {"padding": 1})
        for width, row in zip(around(8, 16, 32, 64), itertools.cycle(around(6, 12)))
    ),
    (2, 257, 17, (4, 5), (1, 1), {}),
    (1, 33, 130, (7, 7), (3, 3), {"padding": 1, "stride": 2}),
    (1, 17, 515, (3, 5), (1, 1), {"stride": 2}),
    (3, 64, 48, (9, 11), (3, 3), {"padding": 2, "dilation": 2}),
    (1, 300, 3, (11,), (5,), {"padding": 2}),
    (70, 9, 10, (1, 1), (1, 1), {}),
    (3, 7, 9, (5, 4), (5, 4), {}),
    # Filters that outweigh the unfolded image.
    (1, 65, 130, (5, 6), (3, 3), {"padding": 1, "stride": 2}),
    (2, 40, 200, (9,), (5,), {"padding": 1, "dilation": 2}),
    # Few channels.
    (2, 3, 33, (29, 31), (7, 7), {"stride": 2, "padding": 3}),
    (1, 1, 1, (1031,), (17,), {"padding": 8}),
    (1, 1, 9, (340,), (300,), {"stride": 7}),
    (2, 2, 5, (9, 10, 11), (3, 3, 3), {"padding": 1}),
    (1, 3, 17, (8, 12), (4, 4), {"stride": 4}),
    (3, 2, 3, (61, 67), (3, 3), {}),
    # Depthwise.
    *((1, c, c, (7, 9), (3, 3), {"groups": c, "padding": 1}) for c in (3, 8, 15, 17, 67)),
    (2, 33, 33, (19, 18), (5, 5), {"groups": 33, "padding": 2, "stride": 2}),
    (2, 17, 17, (131,), (4,), {"groups": 17, "padding": [[3, 0]], "dilation": 2}),
    (1, 5, 5, (61, 47), (3, 4), {"groups": 5, "stride": [3, 2], "dilation": [2, 3], "padding": 5}),
    (1, 4, 4, (9, 11), (1, 2), {"groups": 4, "stride": [2, 4]}),
    (1, 4, 4, (2311,), (7,), {"groups": 4, "padding": 9, "stride": 2, "dilation": 2}),
    # Depthwise, with more taps or a wider window than a task can stage.
    (1, 4, 4, (1040,), (1025,), {"groups": 4}),
    (1, 4, 4, (4200,), (2,), {"groups": 4, "dilation": 4100}),
    (1, 9, 9, (5, 6, 7), (3, 3, 3), {"groups": 9, "padding": 1, "stride": [1, 2, 1]}),
    (2, 17, 34, (8, 9), (3, 3), {"groups": 17, "padding": 1}),
    (1, 34, 17, (8, 9), (3, 3), {"groups": 17}),
    # Many phases.
    (2, 3, 5, (17, 19), (16, 16), {"stride": 8, "padding": 4}),
    (1, 4, 6, (23, 31), (7, 11), {"stride": [6, 9], "dilation": [3, 2], "groups": 2}),
    (1, 4, 2, (6, 7, 9), (5, 3, 6), {"stride": [4, 4, 3], "padding": 2, "groups": 2}),
    # Windows that read little of what they span.
    (2, 3, 2, (5, 6), (3, 3), {"dilation": 100, "padding": 100}),
    (1, 4, 4, (9, 40), (3, 2), {"dilation": [900, 1], "padding": [903, 0], "groups": 4}),
    (2, 3, 2, (3, 4), (3, 2), {"stride": [70, 60], "padding": [[70, 0], 59]}),
    # Grouped.
    (2, 32, 32, (9, 9), (3, 3), {"groups": 8, "padding": 1}),
    (1, 51, 57, (40,), (3,), {"groups": 3, "stride": 3}),
    (1, 18, 34, (4, 5, 7), (2, 3, 2), {"groups": 2, "stride": 2, "dilation": [1, 1, 3]}),
]
# Images that are worked on in slabs of samples or of one sample's rows, or in depthwise blocks.
LARGE = [
    ("nchw", 9, 8, 3, (250, 251), (3, 2), {"padding": 1}),
    ("nhwc", 1, 4, 4, (1031, 1033), (3, 1), {"padding": [2, 0], "dilation": [2, 1], "groups": 2}),
    ("nchw", 2, 20, 20, (131, 523), (3, 3), {"padding": 1, "groups": 20}),
    ("nchw", 1, 4, 2, (103, 102, 101), (3, 1, 1), {"padding": 1, "stride": [2, 1, 1]}),
    ("nchw", 1, 3, 2, (1500007,), (3,), {"padding": 1, "stride": 2}),
]


def case(declaration, layout, biased, batch, taken, given, image, kernel, params):
    leading, other = (given, taken) if declaration is cmd.convolution else (taken, given)
    x = join(layout, batch, taken, image)
    w = join(layout, leading, other // params.get("groups", 1), kernel)
    return Case(declaration(layout=layout, **params), x, w, (given,) if biased else None)


def in_both_layouts(declaration, rows):
    return [
        case(declaration, layout, (index + turn) % 2, *row)
        for index, row in enumerate(rows)
        for turn, layout in enumerate(["nchw", "nhwc"])
    ]


def family(declaration, small, large, refused):
    samples(
        declaration,
        small=in_both_layouts(declaration, SMALL + small),
        edges=in_both_layouts(declaration, EDGES),
        large=[case(declaration, layout, True, *row) for layout, *row in large],
        refused=[
            (Case(declaration(), (3, 5), (3, 3)), "1 to 3 spatial axes"),
            (Case(declaration(), (1, 3, 5), (3, 3, 1, 1)), "w must have rank 3"),
            (Case(declaration(), (1, 2, 5), (3, 3, 1)), "x must have 3 channels"),
            (Case(declaration(groups=2), (1, 4, 5), (3, 2, 1)), "no multiple of groups=2"),
            (Case(declaration(), (1, 3, 5), (3, 3, 1), (2,)), r"bias must have shape \[3\]"),
            (Case(declaration(), (1, 3, 5), (3, 3, 0)), "empty kernel"),
            (Case(declaration(stride=[1, 1]), (1, 3, 5), (3, 3, 1)), "stride must have one entry"),
            *refused,
        ],
        magnitudes=sum_of_terms,
    )


family(
    cmd.convolution,
    small=[
        (1, 2, 3, (2, 3), (7, 5), {"padding": "same"}),
        (1, 2, 3, (0, 3), (1, 2), {"padding": 1}),
    ],
    large=LARGE[:4],
    refused=[(Case(cmd.convolution(dilation=3), (1, 1, 6), (1, 1, 3)), "window of 7 does not fit")],
)
family(
    cmd.convolution_transpose,
    small=[
        (2, 2, 3, (3, 4), (3, 2), {"stride": [2, 3], "padding": 1, "output_padding": [1, 2]}),
        (1, 2, 2, (4,), (2,), {"dilation": 3, "output_padding": 2}),
    ],
    large=LARGE[4:],
    refused=[
        (Case(cmd.convolution_transpose(output_padding=1), (1, 1, 4), (1, 1, 2)), "output_padding"),
        (Case(cmd.convolution_transpose(padding=3), (1, 1, 4), (1, 1, 2)), "leaves no output"),
        (Case(cmd.convolution_transpose(3, "same"), (1, 1, 4), (1, 1, 2)), "'same' padding needs"),
    ],
)
