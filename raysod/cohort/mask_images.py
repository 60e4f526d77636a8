"""Decoding of a mask image into its stored values, palette and transparency."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raysod.cohort.outlines import AnnotationError
from raysod.storage.paths import opened, source

TIFF_SUFFIXES = (".tif", ".tiff")
GRAY_STEP = 0x010101
"""The gray level n is the color n * GRAY_STEP."""
WHITE = 255 * GRAY_STEP
_ORIENTATION_TAG = 274
_MAX_CHANNELS = 4
_JPEG_ERROR = "is compressed as JPEG, which alters pixel values; export the mask as PNG"


class MaskImage(NamedTuple):
    pixels: NDArray
    """[H, W]: values, palette indices, or colors as 0xRRGGBB if `is_rgb`."""
    is_rgb: bool = False
    palette: NDArray | None = None
    """The color of each index, as 0xRRGGBB."""
    opaque: NDArray[np.bool_] | None = None
    """[H, W], or None if the alpha channel is absent or constant."""
    ambiguity: str = ""
    """Why nonzero cannot be assumed to mean lesion, as a clause to follow the list of values."""


def decode_mask(path: Path, max_pixels: int) -> MaskImage:
    """Decode the image, or the finest level of a pyramid that has at most `max_pixels`."""
    from PIL import Image

    decode = _decode_tiff if path.suffix.lower() in TIFF_SUFFIXES else _decode_bitmap
    try:
        image = decode(path, max_pixels)
    except AnnotationError:
        raise
    except Image.DecompressionBombError as error:
        raise _build_size_error(max_pixels) from error
    except Exception as error:  # Each decoder fails on a damaged file in its own way.
        raise AnnotationError(f"cannot be read as an image ({error})") from error
    pixels = image.pixels
    if pixels.ndim != 2 or not pixels.size or pixels.dtype.kind not in "uif":
        raise AnnotationError(
            f"holds {pixels.dtype} values in the shape {pixels.shape}; expected a plane of integers"
        )
    if pixels.dtype.kind == "f" and not (np.isfinite(pixels) & (pixels == pixels.round())).all():
        raise AnnotationError("holds fractions or NaN; expected one integer for each class")
    if image.palette is not None and pixels.max() >= len(image.palette):
        raise AnnotationError(f"holds the index {pixels.max()}, which its palette does not have")
    return image


def _decode_bitmap(path: Path, max_pixels: int) -> MaskImage:
    from PIL import Image

    formats = ["PNG", "BMP", "GIF", "JPEG"]
    with opened(path) as file:
        image: Any = Image.open(file, formats=formats)
        if image.format in ("JPEG", "MPO"):
            raise AnnotationError(_JPEG_ERROR)
        if image.width * image.height > max_pixels:
            raise _build_size_error(max_pixels)
        image.verify()  # Decoding alone does not check a PNG's checksums.
        image = Image.open(file, formats=formats)
        _check_plane_count(getattr(image, "n_frames", 1))
        raw_mode = image.png.im_rawmode if image.format == "PNG" else ""
        _check_orientation(image.getexif().get(_ORIENTATION_TAG, 1))
        if raw_mode.endswith(";16B") and len(image.getbands()) > 1:
            import imagecodecs

            file.seek(0)  # Pillow would keep only the high byte of each channel.
            samples = imagecodecs.png_decode(file.read())
            return _merge_channels(samples, has_alpha=samples.shape[2] in (2, 4))
        samples = np.asarray(image)

    transparency = image.info.get("transparency")
    if samples.ndim == 3:
        if transparency is not None and image.mode == "RGB":
            alpha = (samples != transparency).any(axis=2).astype(np.uint8)
            samples = np.dstack([samples, alpha])
        return _merge_channels(samples, has_alpha=samples.shape[2] in (2, 4))
    palette, ambiguity = None, ""
    if image.mode == "P":
        palette = _pack_colors(np.reshape(image.getpalette(), (-1, 3)))
        used_colors = palette[np.unique(samples)]
        if image.format == "GIF" and palette[0] == 0 and (used_colors % GRAY_STEP == 0).all():
            # GIF has no gray mode, and its encoders renumber the gray levels that occur.
            samples, palette = (palette // GRAY_STEP).astype(np.uint8)[samples], None
        elif used_colors.tolist() == [WHITE, 0]:
            # A color quantizer may number the white foreground 0.
            ambiguity = ", displayed as white and black"
    elif image.mode == "1":
        samples, palette = (samples != 0).astype(np.uint8), _build_gray_palette(1)
    elif raw_mode in ("L;2", "L;4"):
        palette = _build_gray_palette(int(raw_mode[-1]))
        samples = samples // (255 // (len(palette) - 1))  # Pillow scales them to 8 bits.
    if isinstance(transparency, bytes):
        transparent_values = [index for index, alpha in enumerate(transparency) if alpha == 0]
    else:
        transparent_values = [min(transparency or 0, 1 if image.mode == "1" else 65535)]
    hidden_values = [value for value in transparent_values if value and (samples == value).any()]
    if hidden_values:
        ambiguity = f", of which {hidden_values[0]} is transparent"
    return MaskImage(samples, palette=palette, ambiguity=ambiguity)


def _decode_tiff(path: Path, max_pixels: int) -> MaskImage:
    import tifffile

    with source(path, scattered=True) as file, tifffile.TiffFile(file) as tiff:
        page = _select_tiff_level(tiff, max_pixels)
        _check_tiff_page(page, tiff.filehandle.size, max_pixels)
        samples = page.asarray()
        photometric, colormap = page.photometric, page.colormap
        # Both write foreground as nonzero, whichever way they display it.
        stores_labels = tiff.is_shaped or tiff.is_imagej
    if samples.dtype == bool:
        samples = samples.astype(np.uint8)
    if samples.ndim == 3:
        samples = np.moveaxis(samples, page.axes.index("S"), -1)
        return _merge_tiff_samples(samples, page)
    if photometric == tifffile.PHOTOMETRIC.PALETTE:
        if np.ndim(colormap) != 2 or samples.dtype.kind != "u":
            raise AnnotationError("is a palette TIFF without a valid ColorMap or unsigned indices")
        colors = colormap.T >> 8 if colormap.max() > 255 else colormap.T
        return MaskImage(samples, palette=_pack_colors(colors))
    if photometric == tifffile.PHOTOMETRIC.MINISWHITE and not stores_labels:
        return MaskImage(samples, ambiguity=", and displays 0 as white (WhiteIsZero)")
    is_packed = page.bitspersample < 8 and samples.dtype.kind == "u"
    palette = _build_gray_palette(page.bitspersample) if is_packed else None
    return MaskImage(samples, palette=palette)


def _select_tiff_level(tiff: Any, max_pixels: int) -> Any:
    series, *other_series = tiff.series
    page = series.keyframe
    # Smaller images are thumbnails or pyramid levels.
    full_size_count = sum(other.keyframe.imagewidth >= page.imagewidth for other in other_series)
    plane_count = series.size // max(page.size, 1)
    _check_plane_count(max(plane_count, len(series), page.imagedepth) + full_size_count)
    for level in series.levels:
        if level.keyframe.imagewidth * level.keyframe.imagelength <= max_pixels:
            _check_orientation(page.tags.valueof(_ORIENTATION_TAG, 1))
            return level.keyframe
    raise _build_size_error(max_pixels)


def _check_tiff_page(page: Any, file_size: int, max_pixels: int) -> None:
    if "JPEG" in (name := getattr(page.compression, "name", "")) and not name.startswith(
        ("JPEG2", "JPEG_2", "JPEGX")
    ):
        raise AnnotationError(_JPEG_ERROR)
    color_space = getattr(page.photometric, "name", page.photometric)
    if color_space not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE"):
        raise AnnotationError(f"has the color space {color_space}; expected gray, palette or RGB")
    if page.samplesperpixel > _MAX_CHANNELS:
        raise _build_channel_error(page.samplesperpixel)
    if page.tilewidth * page.tilelength * page.tiledepth > max(max_pixels, 1 << 24):
        raise _build_size_error(max_pixels)
    # tifffile fills missing strips and tiles with zeros.
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    if len(segments) != math.prod(page.chunked) or max(map(sum, segments)) > file_size:
        raise AnnotationError("cannot be read as an image (strips or tiles are missing)")


def _merge_tiff_samples(samples: NDArray, page: Any) -> MaskImage:
    import tifffile

    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    color_count = 3 if is_rgb else 1
    has_alpha = samples.shape[2] == color_count + 1 and any(page.extrasamples)
    if not has_alpha and samples.shape[2] > color_count:
        extra_samples = samples[..., color_count:]
        is_padding = is_rgb and np.ptp(extra_samples) == 0
        if not is_padding and (extra_samples != samples[..., :1]).any():
            raise _build_channel_error(samples.shape[2])
        samples = samples[..., :color_count]
    return _merge_channels(samples, has_alpha=has_alpha)


def _merge_channels(samples: NDArray, *, has_alpha: bool) -> MaskImage:
    """Reduce gray or RGB `samples`, [H, W, C] with any alpha channel last, to one plane."""
    opaque, ambiguity = None, ""
    if has_alpha:
        samples, alpha = samples[..., :-1], samples[..., -1]
        if alpha.min() != alpha.max():
            opaque = alpha > 0
            if np.ptp(alpha[opaque]):
                raise AnnotationError(
                    "has several levels of opacity in its alpha channel; save it without one"
                )
            if samples.any() and not samples[opaque].any():
                ambiguity = ", of which only 0 is opaque"
    if (samples == samples[..., :1]).all():
        return MaskImage(samples[..., 0], opaque=opaque, ambiguity=ambiguity)
    if samples.dtype != np.uint8 or samples.shape[2] != 3:
        raise AnnotationError(f"has colors of type {samples.dtype}; expected 8-bit RGB or gray")
    return MaskImage(_pack_colors(samples), is_rgb=True, opaque=opaque, ambiguity=ambiguity)


def _pack_colors(rgb: NDArray) -> NDArray[np.int32]:
    red, green, blue = (rgb[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _build_gray_palette(bit_depth: int) -> NDArray:
    return np.linspace(0, 255, 2**bit_depth).round().astype(np.int32) * GRAY_STEP


def _check_plane_count(plane_count: int) -> None:
    if plane_count > 1:
        raise AnnotationError(f"has {plane_count} frames or pages; save the lesion's as one image")


def _check_orientation(orientation: int) -> None:
    # Viewers apply the tag and array libraries do not, so the intended frame is unknown.
    if orientation not in (0, 1):
        raise AnnotationError(
            f"has the orientation tag {orientation}, which rotates or mirrors it; "
            "save it in the slide's orientation, without the tag"
        )


def _build_channel_error(channel_count: int) -> AnnotationError:
    return AnnotationError(
        f"has {channel_count} channels that are not RGB or alpha; save the lesion's as one image"
    )


def _build_size_error(max_pixels: int) -> AnnotationError:
    return AnnotationError(
        f"is over the limit of {max_pixels:,} pixels; save it smaller, or as a pyramidal TIFF"
    )
