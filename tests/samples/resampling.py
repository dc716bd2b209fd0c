import numpy as np

from nnc import cmd
from tests.samples.record import Case, Operand, relative, samples, sum_of_terms


def filtered_terms(trial):
    """Cubic weights have both signs, and their sizes sum to under 2 on each axis."""
    if trial.command.forward.mode != "cubic":
        return sum_of_terms(trial)
    source, (result,) = abs(next(iter(trial.named.values()))), trial.expected
    readers = np.prod(np.maximum(np.divide(source.shape, result.shape), 1))
    return [2 * np.nanmax(source) * (readers if trial.command.is_backward else 1)]


samples(
    cmd.upsample,
    small=[
        Case(cmd.upsample(scale=2), (2, 3, 3, 4)),
        Case(cmd.upsample(size=[7, 2], mode="nearest_exact", layout="nhwc"), (1, 3, 5, 2)),
        Case(cmd.upsample(scale=[1.7, 1.1], mode="linear"), (2, 1, 4, 3)),
        Case(cmd.upsample(size=[5, 1], mode="linear", align_corners=True), (1, 2, 3, 4)),
        Case(cmd.upsample(size=[3, 2, 5], mode="linear", layout="nhwc"), (1, 2, 7, 1, 3)),
        Case(cmd.upsample(scale=0.4), (2, 2, 9)),
        Case(cmd.upsample(scale=0.6, precision="float32"), (1, 2, 10)),
        Case(
            cmd.upsample(scale=1.2, coordinates="half_pixel", rounding="ceil", precision="float32"),
            (1, 2, 10),
        ),
        Case(cmd.upsample(size=3), (2, 2, 3)),
        Case(cmd.upsample(scale=2, mode="linear"), (0, 2, 3)),
        Case(cmd.upsample(scale=[1.1, 2.4], mode="cubic", coordinates="asymmetric"), (1, 2, 4, 3)),
        Case(cmd.upsample(2, mode="cubic", antialias=True, exclude_outside=True), (1, 2, 9)),
        Case(cmd.upsample(4, mode="linear", antialias=True, aspect="not_larger"), (1, 1, 5, 9)),
        Case(cmd.upsample(5, coordinates="half_pixel", rounding="round_prefer_floor"), (1, 2, 4)),
        Case(
            cmd.upsample(5, mode="linear", roi=[[-0.3, 0.8], [0, 1.5]], extrapolation=7),
            (1, 2, 5, 3),
        ),
        Case(cmd.upsample(3, roi=[[2, 3]]), (1, 2, 3)),
        Case(
            cmd.upsample(scale=1.3, coordinates="half_pixel_symmetric", rounding="ceil"), (1, 1, 6)
        ),
        Case(cmd.upsample([1, 7], mode="linear", coordinates="pytorch_half_pixel"), (1, 1, 4, 3)),
        Case(
            cmd.upsample(4, coordinates="tf_half_pixel_for_nn", aspect="not_smaller"), (1, 1, 3, 5)
        ),
        Case(cmd.upsample(5, coordinates="align_corners", rounding="round_prefer_ceil"), (1, 2, 3)),
        Case(cmd.upsample(7, mode="cubic", cubic_a=-0.5), (1, 2, 4)),
    ],
    edges=[
        Case(cmd.upsample(scale=2, mode="linear"), (2, 3, 33, 17)),
        Case(cmd.upsample(scale=1.5, mode="linear", layout="nhwc"), (1, 5, 7, 129)),
        Case(cmd.upsample(size=1025, mode="linear"), (1, 2, 3)),
        Case(cmd.upsample(size=[5, 70]), (2, 17, 19, 9)),
        Case(cmd.upsample([37, 3], mode="cubic", antialias=True), (1, 3, 17, 131)),
    ],
    large=[Case(cmd.upsample(scale=2, mode="linear"), (1, 9, 67, 131))],
    refused=[
        (Case(cmd.upsample(scale=0.3), (1, 1, 3)), "empty or too long"),
        (Case(cmd.upsample(scale=1e300), (1, 1, 3)), "empty or too long"),
        (Case(cmd.upsample(size=[2, 2]), (1, 1, 3)), "one entry for each of 1 spatial"),
        (Case(cmd.upsample(size=2), (1, 1, 0)), "empty spatial axis"),
    ],
    magnitudes=filtered_terms,
)


def rois(count, batch, reach):
    """Some lie partly outside the image, and some are inverted."""

    def draw(rng, shape, dtype):
        corners = rng.integers(-8, 4 * reach + 8, (count, 4)) / 4
        corners[::2] = np.sort(corners[::2].reshape(-1, 2, 2), 1).reshape(-1, 4)
        return np.column_stack([rng.integers(batch, size=count), corners])

    return Operand((count, 5), draw, steady=True)


def with_roi(*roi):
    listed = Operand((2, 5), lambda *_: np.array([[0, 0, 0, 1, 1], roi]))
    return Case(cmd.roi_align(1), (2, 1, 3, 3), listed, outputs=[(2, 1, 1, 1)])


samples(
    cmd.roi_align,
    small=[
        Case(cmd.roi_align(2), (2, 3, 7, 6), rois(5, 2, 7)),
        Case(cmd.roi_align([2, 3], 0.5, 2, True, "nhwc"), (2, 5, 7, 2), rois(4, 2, 14)),
        Case(cmd.roi_align(1, aligned=True), (1, 2, 1, 1), rois(3, 1, 2)),
        Case(cmd.roi_align(2, 16), (1, 2, 3, 2), rois(5, 1, 2)),
        Case(cmd.roi_align(2), (1, 2, 3, 3), rois(0, 1, 3)),
        Case(cmd.roi_align(2), (1, 0, 3, 3), rois(2, 1, 3)),
    ],
    edges=[
        Case(cmd.roi_align(7, sampling_ratio=2), (2, 17, 13, 19), rois(9, 2, 19)),
        Case(cmd.roi_align(2, layout="nhwc"), (1, 3, 4, 1031), rois(2, 1, 4)),
    ],
    refused=[
        *((with_roi(bad, 0, 0, 1, 1), "batch indices in rois") for bad in (2, -1, np.nan)),
        *((with_roi(0, 0, bad, 1, 1), "rois must be finite") for bad in (np.nan, -np.inf, np.inf)),
        (Case(cmd.roi_align(1), (1, 1, 3), rois(1, 1, 1)), "2 spatial axes"),
        (Case(cmd.roi_align(1), (1, 1, 3, 3), (2, 4)), r"rois must have shape \[2, 5\]"),
    ],
    magnitudes=lambda trial: trial.absolute("x", "dy").expected,
)


samples(
    cmd.roi_pool,
    small=[
        Case(cmd.roi_pool(2), (2, 3, 7, 6), rois(5, 2, 7)),
        Case(cmd.roi_pool([3, 2], 0.5), (2, 2, 5, 7), rois(4, 2, 14)),
        Case(cmd.roi_pool([2, 3], 0.5, 2, True), (2, 2, 5, 7), rois(4, 2, 14)),
        Case(cmd.roi_pool(2, 16, 0), (1, 2, 3, 2), rois(5, 1, 2)),
        Case(cmd.roi_pool(2), (1, 2, 3, 3), rois(0, 1, 3)),
        Case(cmd.roi_pool(2), (1, 0, 3, 3), rois(2, 1, 3)),
    ],
    edges=[Case(cmd.roi_pool(7), (2, 17, 13, 19), rois(9, 2, 19))],
    refused=[
        (Case(cmd.roi_pool(1), *with_roi(*roi).inputs, outputs=[(2, 1, 1, 1)]), message)
        for roi, message in (
            ((2, 0, 0, 1, 1), "batch indices in rois"),
            ((0, 0, np.nan, 1, 1), "rois must be finite"),
        )
    ],
    magnitudes=lambda trial: (
        trial.absolute("dy").expected if trial.command.is_backward else relative(trial)
    ),
)
