"""Views of images that hide a command's `layout`."""

from __future__ import annotations

from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.commands.geometry.windows import channels_first


def as_image(command: Forward, region: Region) -> Region:
    """Views an operand that is in the command's `layout` as [N, C, *spatial]."""
    return region.permute(channels_first(command.params["layout"], region.rank))
