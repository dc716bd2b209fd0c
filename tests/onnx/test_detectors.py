"""A tiny SSD, with its post-processing spelled as PyTorch's exporter traces torchvision's."""

import numpy as np
import pytest

from tests.onnx.models import check, commands, noise, write

CLASSES = 4
HEAD = f"""
    grown = Conv(image, grow)
    clipped = Clip(grown, low, high)
    features = Conv<group = 8, pads = [1, 1, 1, 1], strides = [2, 2]>(clipped, window)
    maps = Conv(features, head)
    pixels = Transpose<perm = [0, 2, 3, 1]>(maps)
    rows = Constant<value_ints = [-1, {CLASSES + 4}]>()
    anchors = Reshape(pixels, rows)
    parts = Constant<value_ints = [{CLASSES}, 2, 2]>()
    logits, corners, logs = Split<axis = 1>(anchors, parts)
    scores = Softmax(logits)
    sides = Exp(logs)
    ends = Add(corners, sides)
    boxes = Concat<axis = 1>(corners, ends)
    zero = Constant<value = int64 {{0}}>()
    first = Constant<value_ints = [0]>()
    second = Constant<value_ints = [1]>()
    flat = Constant<value_ints = [-1]>()
"""
ROUND = """
    label# = Constant<value = int64 {#}>()
    column# = Gather<axis = 1>(scores, label#)
    threshold# = Constant<value = float {0.4}>()
    keep# = Greater(column#, threshold#)
    found# = NonZero(keep#)
    places# = Transpose<perm = [1, 0]>(found#)
    kept# = GatherND(column#, places#)
    theirs# = GatherND(boxes, places#)
    shape# = Shape(kept#)
    length# = Gather(shape#, zero)
    lengths# = Unsqueeze(length#, first)
    limit# = Constant<value = int64[1] {5}>()
    both# = Concat<axis = 0>(limit#, lengths#)
    least# = ReduceMin<keepdims = 0>(both#)
    count# = Reshape(least#, second)
    best#, order# = TopK(kept#, count#)
    chosen# = Gather(theirs#, order#)
    size# = Shape(best#)
    labels# = ConstantOfShape<value = int64[1] {#}>(size#)
"""
SUPPRESSION = """
    all_boxes = Concat<axis = 0>(chosen1, chosen2, chosen3)
    all_scores = Concat<axis = 0>(best1, best2, best3)
    all_labels = Concat<axis = 0>(labels1, labels2, labels3)
    elements = Size(all_boxes)
    is_empty = Equal(elements, zero)
    survivors = If(is_empty) <
        then_branch = nothing () => (int64[] none) { none = Constant<value = int64[0] {}>() },
        else_branch = some () => (int64[] indices) {
            box_lists = Unsqueeze(all_boxes, first)
            score_list = Unsqueeze(all_scores, first)
            score_lists = Unsqueeze(score_list, first)
            most = Constant<value_ints = [1000]>()
            overlap = Constant<value_floats = [0.3]>()
            triples = NonMaxSuppression(box_lists, score_lists, most, overlap)
            third = Constant<value_int = 2>()
            indices = Gather<axis = 1>(triples, third)
        }>
    found_boxes = Gather(all_boxes, survivors)
    found_scores = Gather(all_scores, survivors)
    found_labels = Gather(all_labels, survivors)
"""


def detector(folder, old="", new=""):
    rounds = "".join(ROUND.replace("#", str(label)) for label in range(1, CLASSES))
    assert old in rounds
    outputs = "float[] found_boxes, float[] found_scores, int64[] found_labels, float[] all_scores"
    body = HEAD + rounds.replace(old, new) + SUPPRESSION
    weights = {"grow": noise(8, 3, 1, 1), "window": noise(8, 1, 3, 3) / 3}
    weights |= {
        "head": noise(CLASSES + 4, 8, 1, 1) / 3,
        "low": np.float32(0),
        "high": np.float32(6),
    }
    return write(folder, f"(float[1, 3, h, w] image) => ({outputs}) {{ {body} }}", **weights)


def pictures():
    """Among them are one with no object, one with fewer anchors than the limit, and a NaN."""
    images = [noise(1, 3, 12, 14, seed=seed) for seed in range(3)]
    images += [np.zeros((1, 3, 6, 6), np.float32), 2 * noise(1, 3, 2, 4)]
    images[2][0, 0, 3, 3] = np.nan
    return [{"image": image} for image in images]


def test_the_loop_over_classes_becomes_one_selection(tmp_path):
    assert commands(check(detector(tmp_path), *pictures())).count("top_k") == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("threshold2 = Constant<value = float {0.4}", "threshold2 = Constant<value = float {0.2}"),
        ("limit3 = Constant<value = int64[1] {5}", "limit3 = Constant<value = int64[1] {1}"),
        ("= TopK(kept1", "= TopK<largest = 0>(kept1"),
        ("keep2 = Greater(column2", "keep2 = Greater(column1"),
        ("theirs2 = GatherND(boxes", "theirs2 = GatherND(scores"),
    ],
)
def test_rounds_that_differ_are_left_alone(tmp_path, old, new):
    assert commands(check(detector(tmp_path, old, new), pictures()[0])).count("top_k") >= 3
