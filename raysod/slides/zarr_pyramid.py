"""OME-Zarr images, versions 0.1 to 0.6, as a directory or a ZIP file."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from imagecodecs.numcodecs import register_codecs
from numpy.typing import NDArray
from zarr.storage import LocalStore, ZipStore

from raysod.errors import SlideError
from raysod.slides import ome
from raysod.slides.grid_level import GridLevel, check_block_size
from raysod.slides.levels import Level, Pyramid
from raysod.slides.pixels import PICTURE, Pixels
from raysod.slides.samples import check_data_type
from raysod.slides.tiff_pyramid import level_scales

_NEWEST_VERSION = (0, 6)
_IMAGE_CODECS = {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp")}

type _Json = Mapping[str, Any]


@dataclass(frozen=True)
class _Axes:
    names: list[str]
    x: int
    y: int
    channel: int | None
    microns_per_unit: tuple[float, float]
    """For x and y; 0 where no known unit is stated."""


@dataclass(kw_only=True, eq=False)
class ZarrLevel(GridLevel):
    array: zarr.Array
    axes: _Axes
    channel_indices: tuple[int, ...]

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.array.chunks[self.axes.y], self.array.chunks[self.axes.x]

    def read_block(self, row: int, column: int) -> Pixels:
        height, width = self.block_shape
        selection = [slice(None)] * self.array.ndim
        selection[self.axes.y] = slice(row * height, (row + 1) * height)
        selection[self.axes.x] = slice(column * width, (column + 1) * width)
        try:
            chunk = np.asarray(self.array[tuple(selection)])
        except Exception as error:  # Each codec has its own exception types.
            raise self.make_corruption_error(row, column, error) from error
        # Every other axis, apart from the channels, has size 1.
        chunk = np.moveaxis(chunk, (self.axes.y, self.axes.x), (0, 1))
        samples = chunk.reshape(*chunk.shape[:2], -1).take(self.channel_indices, axis=2)
        # Zarr returns the fill value, by default 0, for a chunk that was never written.
        is_empty = [not samples[..., index].any() for index in range(samples.shape[2])]
        if all(is_empty):
            return np.full((*samples.shape[:2], 3), PICTURE.blank, np.uint8)
        if sum(is_empty) == 1 and np.count_nonzero(np.ptp(samples, axis=(0, 1))) == 2:
            raise self.make_corruption_error(row, column, "the chunk of one channel is missing")
        return PICTURE.convert(samples.astype(samples.dtype.newbyteorder("="), copy=False))


def open_zarr_pyramid(path: Path, resources: ExitStack) -> Pyramid:
    register_codecs(_IMAGE_CODECS, verbose=False)
    store = LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")
    root = zarr.open(store, mode="r")
    resources.callback(store.close)
    if not isinstance(root, zarr.Group):
        raise SlideError("it is a Zarr array without OME metadata; save it as OME-Zarr")
    metadata = _get_metadata(root)
    if "bioformats2raw.layout" not in metadata or "plate" in metadata:
        return _open_image(root)
    # bioformats2raw writes each image of the source file, its label too, as a numbered group.
    groups = [group for name, group in sorted(root.groups()) if name.isdigit()]
    if not groups:
        raise SlideError("it has the bioformats2raw layout, but no image group named '0'")
    return _open_image(groups[ome.select_main_image([_get_extent(group) for group in groups])])


def _get_metadata(group: zarr.Group) -> _Json:
    attributes: _Json = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _get_multiscale(group: zarr.Group) -> _Json:
    metadata = _get_metadata(group)
    for key in ("plate", "well", "image-label", "scene"):
        if key in metadata:
            raise SlideError(f"it is an OME-Zarr {key!r} group; give the path of one image group")
    if not (multiscales := metadata.get("multiscales")):
        raise SlideError("it is a Zarr group without OME 'multiscales'; save it as OME-Zarr")
    if len(paths := {multiscale["datasets"][0]["path"] for multiscale in multiscales}) > 1:
        raise SlideError(f"it holds several images, {sorted(paths)}; save each on its own")
    version = str(metadata.get("version") or multiscales[0].get("version", "0.4"))
    if tuple(int(number) for number in re.findall(r"\d+", version)[:2]) > _NEWEST_VERSION:
        raise SlideError(f"its OME-Zarr version is {version}; save it as version 0.6 or earlier")
    return multiscales[0]


def _open_array(group: zarr.Group, dataset: _Json, axes: _Axes) -> zarr.Array:
    array = group.get(dataset["path"])
    if not isinstance(array, zarr.Array):
        raise SlideError(f"it is incomplete: the array {dataset['path']!r} is missing")
    if array.ndim != len(axes.names):
        raise SlideError(f"it declares the axes {axes.names} for an array of shape {array.shape}")
    return array


def _get_extent(group: zarr.Group) -> ome.ImageExtent:
    multiscale = _get_multiscale(group)
    axes, dataset = _parse_axes(multiscale), multiscale["datasets"][0]
    shape = _open_array(group, dataset, axes).shape
    transformations = list(dataset.get("coordinateTransformations", ()))
    # From version 0.6, these map to further coordinate systems and not to the stated axes.
    if "coordinateSystems" not in multiscale:
        transformations += multiscale.get("coordinateTransformations") or ()
    x, y = (_compose_transformations(transformations, axes)[0] * axes.microns_per_unit).tolist()
    mpp = (x, y) if x and y and transformations else None
    return ome.ImageExtent(shape[axes.x], shape[axes.y], mpp, multiscale.get("name") or "")


def _open_image(group: zarr.Group) -> Pyramid:
    multiscale = _get_multiscale(group)
    axes, datasets = _parse_axes(multiscale), multiscale["datasets"]
    arrays = [_open_array(group, dataset, axes) for dataset in datasets]
    channel_indices = _find_channel_indices(arrays[0], axes, _get_metadata(group))
    sizes = [(array.shape[axes.x], array.shape[axes.y]) for array in arrays]
    if sizes[0] != max(sizes):
        raise SlideError(f"its datasets {sizes} are not ordered from the largest to the smallest")
    levels: list[Level] = []
    for array, size, scale in zip(arrays, sizes, _find_scales(datasets, sizes, axes), strict=True):
        # Some writers reduce the channel axis too.
        if scale and array.size // (size[0] * size[1]) == len(channel_indices):
            check_data_type(array.dtype)
            check_block_size(array.chunks[axes.y], array.chunks[axes.x])
            level = ZarrLevel(
                width=size[0],
                height=size[1],
                scale=scale,
                striped=array.chunks[axes.x] >= size[0],
                array=array,
                axes=axes,
                channel_indices=channel_indices,
            )
            levels.append(level)
    return Pyramid(levels, _get_extent(group).mpp, bits=8 * arrays[0].dtype.itemsize)


def _parse_axes(multiscale: _Json) -> _Axes:
    # Versions 0.1 and 0.2 have five fixed axes, and 0.3 has names only.
    axes = multiscale.get("axes", "tczyx")
    if "coordinateSystems" in multiscale:
        output = multiscale["datasets"][0]["coordinateTransformations"][0]["output"]
        systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
        axes = systems[output if isinstance(output, str) else output["name"]]
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]
    names = [axis["name"].lower() for axis in axes]
    if not {"x", "y"} <= set(names):
        raise SlideError(f"its axes {names} do not include 'x' and 'y'")
    x, y = names.index("x"), names.index("y")
    channels = (
        i for i, axis in enumerate(axes) if axis.get("type") == "channel" or names[i] == "c"
    )
    x_unit, y_unit = (ome.MICRONS_PER_UNIT.get(axes[index].get("unit"), 0) for index in (x, y))
    return _Axes(names, x, y, next(channels, None), (x_unit, y_unit))


def _compose_transformations(
    transformations: Iterable[_Json], axes: _Axes
) -> tuple[NDArray, NDArray]:
    """Return the combined scale and translation, each for x and y."""
    scale, translation = np.ones(2), np.zeros(2)
    for transformation in transformations:
        match transformation:
            case {"type": "identity"}:
                continue
            case {"type": "scale", "scale": values}:
                factor, shift = np.take(values, (axes.x, axes.y)), np.zeros(2)
            case {"type": "translation", "translation": values}:
                factor, shift = np.ones(2), np.take(values, (axes.x, axes.y))
            case {"type": "sequence", "transformations": steps}:
                factor, shift = _compose_transformations(steps, axes)
            case _:
                raise SlideError(f"its coordinate transformation {transformation} is not supported")
        if not (factor > 0).all():
            raise SlideError(f"its coordinate transformation {transformation} has a scale <= 0")
        scale, translation = scale * factor, translation * factor + shift
    return scale, translation


def _find_scales(
    datasets: list[_Json], sizes: list[tuple[int, int]], axes: _Axes
) -> list[tuple[float, float] | None]:
    """Return each level's downsample, or None for one that does not cover level 0 exactly."""
    if not all(dataset.get("coordinateTransformations") for dataset in datasets):
        return level_scales(sizes, (0, 0))
    transforms = [_compose_transformations(d["coordinateTransformations"], axes) for d in datasets]
    base_scale, base_translation = transforms[0]
    scales: list[tuple[float, float] | None] = []
    for size, (scale, translation) in zip(sizes, transforms, strict=True):
        downsample = scale / base_scale
        errors = (sizes[0] / downsample - size, (translation - base_translation) / scale)
        x, y = downsample.tolist()
        scales.append((x, y) if np.abs(errors).max() <= 1 else None)
    return scales


def _find_channel_indices(array: zarr.Array, axes: _Axes, metadata: _Json) -> tuple[int, ...]:
    for index, (name, size) in enumerate(zip(axes.names, array.shape, strict=True)):
        if size != 1 and index not in (axes.x, axes.y, axes.channel):
            raise SlideError(f"it is a stack: its axis {name!r} has size {size}; save one plane")
    count = 1 if axes.channel is None else array.shape[axes.channel]
    channels = [
        ome.Channel(c.get("label") or "", int(c["color"].lstrip("#")[:6], 16))
        if c.get("color")
        else ome.Channel(c.get("label") or "")
        for c in (metadata.get("omero") or {}).get("channels", ())
    ]
    if count not in (1, 3):
        raise SlideError(
            f"it has {count} channels {[channel.name for channel in channels]}, so it may be a "
            "fluorescence image; save a brightfield image with 3 channels"
        )
    return ome.find_rgb_order(channels) if count == 3 and len(channels) > 1 else (0, 1, 2)[:count]
