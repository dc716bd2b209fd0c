"""How pictures and tables become a graph's inputs. The file formats do what is stated here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from nnc.commands.framework import parameters
from nnc.commands.framework.parameters import Converter, Expected, checked
from nnc.core import shapes
from nnc.core.errors import ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import Spec, format_shape

Columns: TypeAlias = tuple[str, ...] | dict[str, tuple[str, ...]]
"""The names of those to read, or under the key "except" of those to leave."""

_LONGEST_SIDE = 2**16
_COLORS_BY_COUNT = {1: "gray", 3: "rgb", 4: "rgba"}
_CHANNEL_COUNTS = {"gray": 1, "rgb": 3, "bgr": 3, "rgba": 4}


class Preprocessing(NamedTuple):
    """What was stated for an input, as plain values that a file can hold."""

    image: dict[str, Any] | None = None
    columns: Columns | None = None

    @staticmethod
    def of(spec: Spec, image: object, columns: object) -> Preprocessing:
        if image is not None and columns is not None:
            raise ParameterError("an input is read from images or from columns, not both", "image")
        if image is None:
            return Preprocessing(columns=checked("columns", columns, parameters.optional(_columns)))
        if not isinstance(image, Mapping):
            raise ParameterError(f"image must be a mapping, found {brief(image)}", "image")
        for key in image:
            if key not in IMAGE_KEYS:
                message = f"unknown key {brief(key)} in image{suggestion(key, IMAGE_KEYS)}"
                raise ParameterError(message, key)
        stated = {key: checked(key, value, IMAGE_KEYS[key]) for key, value in image.items()}
        ImageForm.of(spec, stated)
        return Preprocessing(image=stated)


class ImageForm(NamedTuple):
    """An input's `image` settings, completed from its shape and dtype."""

    layout: str
    """The input's axes: `n` for the batch, `c` for the channels, `h` and `w`."""
    color: str
    background: str
    resize: int | tuple[int, int] | None
    filter: str
    crop: tuple[int, int] | None
    range: tuple[float, float]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def of(spec: Spec, stated: Mapping[str, Any]) -> ImageForm:
        layout = stated.get("layout") or _layout_of(spec)
        if len(layout) != spec.rank:
            message = f"layout {layout} does not suit shape {format_shape(spec.shape)}"
            raise ParameterError(message, "layout")
        sizes: dict[str, Any] = {"c": 1, **dict(zip(layout, spec.shape, strict=True))}
        color = stated.get("color") or _COLORS_BY_COUNT.get(sizes["c"], "rgb")
        channels = _CHANNEL_COUNTS[color]
        if shapes.differ((sizes["c"],), (channels,)):
            message = f"{color} has {channels} channels, but the input has {sizes['c']}"
            raise ParameterError(message, "color")
        resize, crop, sides = stated.get("resize"), stated.get("crop"), (sizes["h"], sizes["w"])
        if isinstance(crop, int):
            crop = (crop, crop)
        elif crop is None and isinstance(resize, int) and all(type(n) is int for n in sides):
            crop = sides
        if isinstance(made := crop or resize, tuple) and shapes.differ(made, sides):
            message = f"images of {format_shape(made)} do not suit shape {format_shape(spec.shape)}"
            raise ParameterError(message, "crop" if crop else "resize")
        mean, std = (tuple(shapes.listed(stated.get(*key))) for key in (("mean", 0), ("std", 1)))
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                message = f"{key} must have one number, or one for each of {channels} channels"
                raise ParameterError(f"{message}, found {len(values)}", key)
        return ImageForm(
            layout=layout,
            color=color,
            background=stated.get("background", "white"),
            resize=resize,
            filter=stated.get("filter", "bilinear"),
            crop=crop,
            range=stated.get("range", (0, 1 if spec.dtype.is_float else 255)),
            mean=mean,
            std=std,
        )


class Augmentation(NamedTuple):
    """The random changes that pictures undergo in training."""

    flip: bool = False
    """Whether half of them are mirrored from left to right."""
    crop: bool | float = False
    """True moves the input's crop to a random place. A number is the least share of the area."""

    @staticmethod
    def of(stated: object) -> Augmentation:
        if not isinstance(stated, Mapping):
            raise ParameterError(
                f"expected a mapping, such as {{flip: true}}, found {brief(stated)}"
            )
        for key in stated.keys() - AUGMENT_KEYS.keys():
            raise ParameterError(f"unknown key {brief(key)}{suggestion(key, AUGMENT_KEYS)}")
        return Augmentation(
            **{k: checked(k, value, AUGMENT_KEYS[k]) for k, value in stated.items()}
        )


@parameters.accepts(type=["boolean", "number"])
def _random_crop(value: object) -> object:
    if not isinstance(value, bool) and not (isinstance(value, int | float) and 0 < value <= 1):
        raise Expected("true, false, or a share of the area above 0 and at most 1")
    return value


AUGMENT_KEYS: Mapping[str, Converter] = {"flip": parameters.flag, "crop": _random_crop}


def _layout_of(spec: Spec) -> str:
    if spec.rank == 2:
        return "hw"
    candidates = {3: ("chw", "hwc"), 4: ("nchw", "nhwc")}.get(spec.rank, ())
    channels = {name: spec.shape[name.index("c")] for name in candidates}
    fitting = [name for name, count in channels.items() if count in (1, 3)]
    fitting = fitting or [name for name, count in channels.items() if count == 4]
    if len(fitting) == 1:
        return fitting[0]
    if spec.rank == 3 and not fitting:
        return "nhw"
    advice = "state the image's layout" if candidates else "images have 2 to 4 axes"
    raise ShapeError(
        f"shape {format_shape(spec.shape)} does not tell where the channels are: {advice}"
    )


def _pair(kind: Converter, meaning: str, *, or_one: bool) -> Converter:
    def convert(value: object) -> object:
        result = parameters.one_or_list(kind)(value)
        if len(result) != 2 if isinstance(result, tuple) else not or_one:
            raise Expected(meaning)
        return result

    return convert


def _names(value: object) -> tuple[str, ...]:
    names = tuple(shapes.listed(value))
    if not names or not all(isinstance(name, str) and name for name in names):
        raise Expected("names, or a mapping of 'except' to names")
    return names


def _columns(value: object) -> object:
    if isinstance(value, Mapping) and list(value) == ["except"]:
        return {"except": _names(value["except"])}
    return _names(value)


_sides = _pair(
    parameters.between(1, _LONGEST_SIDE, parameters.integer),
    "one size, or [height, width]",
    or_one=True,
)
IMAGE_KEYS: Mapping[str, Converter] = {
    "layout": parameters.one_of("nchw", "nhwc", "nhw", "chw", "hwc", "hw"),
    "color": parameters.one_of(*_CHANNEL_COUNTS),
    "background": parameters.one_of("white", "black"),
    "resize": _sides,
    "filter": parameters.one_of("nearest", "bilinear", "bicubic", "lanczos"),
    "crop": _sides,
    "range": _pair(parameters.finite, "[black, white]", or_one=False),
    "mean": parameters.one_or_list(parameters.finite),
    "std": parameters.one_or_list(parameters.positive),
}
