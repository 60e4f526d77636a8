"""Reading a TIFF level directly, so that each stored tile is decoded once."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFrame, TiffPage

from raysod.errors import SlideError
from raysod.slides import codestreams, jpeg
from raysod.slides.grid_level import GridLevel, check_block_size
from raysod.slides.levels import Level
from raysod.slides.pixels import MASK, Pixels, Rendering
from raysod.slides.samples import (
    SampleFormat,
    check_data_type,
    convert_ycbcr_to_rgb,
    infer_ycbcr_from_samples,
    is_alpha_unused,
)

type Pages = list[TiffPage | TiffFrame]

_RAW_STRIP_ROWS = 16
_JPEG_2000 = {33003, 33004, 33005, 34712}


@dataclass(kw_only=True, eq=False)
class TiffLevel(GridLevel):
    pages: Pages
    """One page, or one for each of red, green and blue."""
    rendering: Rendering
    rgb_order: tuple[int, ...] | None = None
    """The indices of red, green and blue, where OME-XML states them."""
    significant_bits: int | None = None
    """The bit depth, where OME-XML states it."""
    is_ycbcr: bool = False
    """Whether the decoded samples are YCbCr although the tags say RGB."""
    shrink: int = 1
    """By how much the JPEG decoder reduces each tile."""

    @classmethod
    def of(
        cls,
        pages: Pages,
        scale: tuple[float, float],
        rendering: Rendering,
        rgb_order: tuple[int, ...] | None = None,
        significant_bits: int | None = None,
    ) -> Self:
        page = layout(pages[0])
        _check_samples(page, rendering)
        if any(layout(other).hash != page.hash for other in pages[1:]):
            raise SlideError("its planes differ in size, tiling or compression; save it as RGB")
        level = cls(
            width=page.imagewidth,
            height=page.imagelength,
            scale=scale,
            striped=not page.is_tiled,
            pages=pages,
            rendering=rendering,
            rgb_order=rgb_order,
            significant_bits=significant_bits,
        )
        if min(level.width, level.height, *level.block_shape) < 1:
            raise SlideError("its header is damaged: it declares an image or tiles of no size")
        check_block_size(*level.block_shape)
        return level

    @cached_property
    def _page(self) -> TiffPage:
        return layout(self.pages[0])

    @cached_property
    def _raw(self) -> bool:
        """Uncompressed rows can be cut anywhere, even where the file has one huge strip."""
        return self.striped and len(self.pages) == 1 and self._page.is_final

    @cached_property
    def block_shape(self) -> tuple[int, int]:
        """The height and width of a stored tile or strip."""
        page = self._page
        if self.striped:
            return _RAW_STRIP_ROWS if self._raw else page.rowsperstrip, self.width
        return page.tilelength // self.shrink, page.tilewidth // self.shrink

    @cached_property
    def _jpeg_prefixes(self) -> list[dict[bool | None, bytes]]:
        """For each page, the prefix by whether a tile's own frame header implies YCbCr."""
        is_colour = self._page.shaped[-1] == 3
        declared = self._page.photometric == PHOTOMETRIC.YCBCR if is_colour else None
        return [
            {
                inferred: jpeg.tiff_prefix(page.jpegtables, ycbcr)
                for inferred, ycbcr in ((None, declared), (True, True), (False, False))
            }
            for page in self.pages
        ]

    @cached_property
    def _sample_format(self) -> SampleFormat:
        page = self._page
        count = len(self.pages) * page.samplesperpixel
        # Three samples of a greyscale page are RGB from a writer that did not tag them.
        colour_count = 3 if (self._alpha_index or count) >= 3 else 1
        indices = self.rgb_order or tuple(range(colour_count))
        premultiplied = False
        if self._alpha_index is not None and not self.has_unused_alpha:
            indices = (*indices, self._alpha_index)
            premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        is_intensity = self.rendering is not MASK and page.photometric != PHOTOMETRIC.PALETTE
        return SampleFormat(
            None if indices == tuple(range(count)) else indices,
            premultiplied=premultiplied,
            is_ycbcr=self.is_ycbcr,
            significant_bits=self.significant_bits or page.bitspersample if is_intensity else None,
        )

    @cached_property
    def has_unused_alpha(self) -> bool:
        """Whether the sample that ExtraSamples declares as alpha is padding."""
        index = self._alpha_index
        return index is not None and is_alpha_unused(self._probe_blocks(64), index)

    def detect_untagged_ycbcr(self) -> bool:
        # libvips writes YCbCr and Bio-Formats RGB under this code, with the same headers.
        if self._page.compression != COMPRESSION.JPEG_2000_LOSSY or self._page.shaped[-1] != 3:
            return False
        return infer_ycbcr_from_samples(self._probe_blocks(16))

    @cached_property
    def _alpha_index(self) -> int | None:
        page = self._page
        first_index = page.samplesperpixel - len(page.extrasamples)
        return next((i for i, kind in enumerate(page.extrasamples, first_index) if kind), None)

    def _probe_blocks(self, count: int) -> Iterator[NDArray]:
        """Yield the samples of up to `count` stored tiles, the same ones on every call."""
        rows, columns = self.grid_shape
        # A regular stride that is a multiple of the grid's width would probe one column only.
        cells = np.random.default_rng(0).permutation(rows * columns)
        height, width = self.block_shape
        blocks = (
            block[: self.height - row * height, : self.width - column * width]
            for row, column in (divmod(int(cell), columns) for cell in cells)
            if (block := self._read_samples(row, column)) is not None
        )
        return islice(blocks, count)

    def previews(self) -> list[Level]:
        page = self._page
        if (
            page.compression != COMPRESSION.JPEG
            or self.striped
            or np.mod(self.block_shape, 8).any()
        ):
            return []
        return [
            replace(
                self,
                width=-(-self.width // shrink),
                height=-(-self.height // shrink),
                scale=(self.scale[0] * shrink, self.scale[1] * shrink),
                shrink=shrink,
            )
            for shrink in (2, 4, 8)
        ]

    @cached_property
    def _blank(self) -> Pixels:
        row = np.full((self.block_shape[1], 3), self.rendering.blank, np.uint8)
        return np.broadcast_to(row, (*self.block_shape, 3))

    def read_block(self, row: int, column: int) -> Pixels:
        samples = self._read_samples(row, column)
        if samples is None:
            return self._blank
        # A mask's values are its palette indices; the colours are for display only.
        if self._page.photometric == PHOTOMETRIC.PALETTE and self.rendering is not MASK:
            return self.rendering.convert(self._palette[samples[..., 0].astype(np.intp)])
        return self.rendering.convert(self._sample_format.normalize_samples(samples))

    def _read_samples(self, row: int, col: int) -> NDArray | None:
        """Return the stored samples [H, W, S], or None for a tile that the scanner left out."""
        tall, wide = self.block_shape
        needed = min(tall, self.height - row * tall), min(wide, self.width - col * wide)
        planes = []
        for page_index in range(len(self.pages)):
            for plane in range(self._page.shaped[0]):
                index = (plane * self.grid_shape[0] + row) * self.grid_shape[1] + col
                try:
                    samples = (
                        self._raw_rows(plane, row * tall, needed[0])
                        if self._raw
                        else self._decode(page_index, index)
                    )
                    if samples is None:
                        return None
                    if not (
                        needed[0] <= samples.shape[0] <= tall
                        and needed[1] <= samples.shape[1] <= wide
                    ):
                        raise ValueError("it is not of the size that the file declares")
                except (ValueError, RuntimeError) as error:
                    raise self.make_corruption_error(row, col, error) from error
                planes.append(samples)
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    @cached_property
    def _palette(self) -> NDArray:
        palette = np.asarray(self._page.colormap).T
        # The specification requires 16-bit entries; libtiff also accepts 8-bit ones.
        return palette.astype(np.uint8) if palette.max() < 256 else palette

    def _bytes(self, offset: int, count: int) -> bytes:
        file = self._page.parent.filehandle
        file.seek(offset)
        data = file.read(count)
        if len(data) < count:
            raise ValueError("the file is truncated")
        return data

    def _raw_rows(self, plane: int, top: int, rows: int) -> NDArray:
        page = self._page
        kind = np.dtype(page.dtype)
        row_bytes = self.width * page.shaped[-1] * kind.itemsize
        start = page.dataoffsets[0] + (plane * self.height + top) * row_bytes
        samples = np.frombuffer(
            self._bytes(start, rows * row_bytes), kind.newbyteorder(page.parent.byteorder)
        )
        return samples.astype(kind, copy=False).reshape(rows, self.width, -1)

    def _decode(self, page_index: int, index: int) -> NDArray | None:
        """Samples [H, W, S], or None for a tile that the scanner left out."""
        page = self.pages[page_index]
        offset, count = page.dataoffsets[index], page.databytecounts[index]
        if not offset or not count:
            return None
        data = self._bytes(offset, count)
        if self._page.compression == COMPRESSION.JPEG:
            at_least = self.block_shape if self.shrink > 1 else (0, 0)
            prefix = self._jpeg_prefixes[page_index][
                codestreams.infer_ycbcr_from_frame_header(data)
            ]
            return jpeg.decode(jpeg.standalone(data, prefix), self._page.shaped[-1], at_least)
        # JPEG 2000 decodes whatever bytes it is given, so its end marker is the only witness.
        if self._page.compression in _JPEG_2000 and b"\xff\xd9" not in data:
            raise ValueError("the end of its JPEG 2000 data is lost")
        samples = np.asarray(self._page.decode(data, index)[0])[0]
        return convert_ycbcr_to_rgb(samples) if _is_left_as_ycbcr(self._page, data) else samples


def layout(page: TiffPage | TiffFrame) -> TiffPage:
    """The page whose tags describe this one; tifffile parses them once for a series."""
    assert page.keyframe is not None
    return page.keyframe


def _is_left_as_ycbcr(page: TiffPage, data: bytes) -> bool:
    """Return whether `data` is JPEG 2000 with YCbCr samples that the decoder does not convert."""
    if page.compression != COMPRESSION.APERIO_JP2000_YCBC and page.photometric != PHOTOMETRIC.YCBCR:
        return False
    header = codestreams.parse_jpeg_2000_header(data)
    return header is not None and not header.has_colour_transform and not header.is_subsampled


def _check_samples(page: TiffPage, rendering: Rendering) -> None:
    allowed = {PHOTOMETRIC.RGB: (3, 4), PHOTOMETRIC.MINISBLACK: (1, 2, 3)}
    allowed[PHOTOMETRIC.PALETTE] = (1,)
    # YCbCr is converted by the codec, which needs all three samples in one tile.
    if page.compression in (COMPRESSION.JPEG, *_JPEG_2000) and page.shaped[-1] == 3:
        allowed[PHOTOMETRIC.YCBCR] = (3,)
    if page.bitspersample == 1:
        # Only masks are bilevel, and writers give them this whatever they mean by it.
        allowed[PHOTOMETRIC.MINISWHITE] = (1,)
    photometric = PHOTOMETRIC(page.photometric)
    if page.samplesperpixel not in allowed.get(photometric, ()) or page.imagedepth > 1:
        raise SlideError(
            f"it holds {page.samplesperpixel} {photometric.name} channels in {page.imagedepth} "
            "planes; only flat RGB and greyscale images can be read"
        )
    if page.compression == COMPRESSION.OJPEG:
        raise SlideError("it uses TIFF's withdrawn kind of JPEG; convert it to a tiled TIFF")
    if page.compression not in TIFF.DECOMPRESSORS:
        raise SlideError(f"its Compression {page.compression!r} is not supported; use JPEG or zlib")
    if rendering is not MASK and photometric != PHOTOMETRIC.PALETTE:
        check_data_type(page.dtype)
    if isinstance(page.bitspersample, tuple):
        raise SlideError(f"its BitsPerSample {page.bitspersample} differ; save it as 8-bit RGB")
