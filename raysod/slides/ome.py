"""The parts of the OME data model that OME-TIFF and OME-Zarr share: units, channels and images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from raysod.errors import SlideError

_UNITS = {
    1e-6: "pm picometer",
    1e-4: "\u00c5 \u212b angstrom",
    1e-3: "nm nanometer nanometre",
    1: "µm \u03bcm um micron microns micrometer micrometre",
    1e3: "mm millimeter millimetre",
    1e4: "cm centimeter centimetre",
    25_400: "in inch",
    1e6: "m meter metre",
}
MICRONS_PER_UNIT = {name: size for size, names in _UNITS.items() for name in names.split()}
_PRIMARY_BY_NAME = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_PRIMARY_BY_COLOUR = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}
_MAX_LABEL_PX = 4096


@dataclass(frozen=True)
class Channel:
    name: str = ""
    colour: int | None = None
    """The display colour, as 0xRRGGBB."""

    def parse_primary(self) -> int | None:
        """Return 0, 1 or 2 if the name says red, green or blue."""
        words = set(re.findall("[a-z]+", self.name.lower()))
        primaries = {_PRIMARY_BY_NAME[word] for word in words & _PRIMARY_BY_NAME.keys()}
        return primaries.pop() if len(primaries) == 1 else None


def find_named_order(channels: Sequence[Channel]) -> tuple[int, ...] | None:
    """Return the indices of the channels named red, green and blue, if there is one of each."""
    return _invert_permutation([channel.parse_primary() for channel in channels])


def find_rgb_order(channels: Sequence[Channel]) -> tuple[int, ...]:
    """Return the indices of red, green and blue among three channels, or raise `SlideError`.

    Names decide before display colours, which writers assign by position when they know no better.
    """
    if order := find_named_order(channels):
        return order
    names = [channel.name for channel in channels]
    colours = [channel.colour for channel in channels]
    # Names such as "Channel 0" and "Channel 1" differ only by an index, and so say nothing.
    indexed_names = (
        {re.sub(rf"(?<!\d)0*{i}(?=\D*$)", "", name) for i, name in enumerate(names, start)}
        for start in (0, 1)
    )
    if len(set(names)) == 1 or any(len(stems) == 1 for stems in indexed_names):
        if order := _invert_permutation([_PRIMARY_BY_COLOUR.get(c or 0) for c in colours]):
            return order
        if len(set(colours)) == 1:
            return 0, 1, 2
    raise SlideError(
        f"its channels {names}, with colours {[c and f'#{c:06X}' for c in colours]}, are not red, "
        "green and blue, so it may be a fluorescence image; save a brightfield image as RGB"
    )


def _invert_permutation(primaries: list[int | None]) -> tuple[int, ...] | None:
    if len(primaries) != 3 or set(primaries) != {0, 1, 2}:
        return None
    return tuple(primaries.index(primary) for primary in range(3))


@dataclass(frozen=True)
class ImageExtent:
    width: int
    height: int
    mpp: tuple[float, float] | None = None
    name: str = ""

    @property
    def area(self) -> int:
        return self.width * self.height


def select_main_image(images: Sequence[ImageExtent]) -> int:
    """Return the index of the largest image. The others must be labels or reduced copies."""
    main_index = max(range(len(images)), key=lambda index: images[index].area)
    main = images[main_index]
    for index, image in enumerate(images):
        has_other_aspect = abs(image.width / image.height * main.height / main.width - 1) > 0.02
        is_associated = re.search("label|macro|overview|preview|thumbnail", image.name.lower())
        is_scan = min(image.width, image.height) > _MAX_LABEL_PX or (
            image.mpp is not None and image.mpp == main.mpp
        )
        if index != main_index and (
            image.area > 0.6 * main.area or (has_other_aspect and is_scan and not is_associated)
        ):
            raise SlideError(
                f"it holds several images or planes ({main.width:,} × {main.height:,} and "
                f"{image.width:,} × {image.height:,} pixels); save each scene as one RGB image"
            )
    return main_index
