"""Drawing a synthetic lymph-node section, cell by cell, at 0.5 µm/px.

It resembles H&E enough for a pretrained encoder to tell its tissues apart, and no more than that.
Germinal centres, sinuses and scattered atypical clusters look much like the lesions, so that one
tile alone is often not enough to tell.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from raysod.slides.pixels import Pixels

MPP = 0.5
_MAP_PX = 4
"""Slide pixels to one pixel of the map of tissue kinds."""
_TISSUE_SHARE = 0.52
_DENSITY_STEPS = 80
"""Steps of a byte to one unit of optical density."""


class Kind(IntEnum):
    GLASS = 0
    LYMPHOID = 1
    STROMA = 2
    GERMINAL = 3
    SINUS = 4
    ATYPICAL = 5
    LESION = 6


@dataclass(frozen=True)
class Look:
    """One kind of tissue. Stains are (haematoxylin, eosin) from 0 to 255; lengths are pixels."""

    cytoplasm: tuple[float, float]
    chromatin: float
    radius: float
    elongation: float
    spacing: float
    lymphocytes: float
    """The share of its nuclei that are ordinary lymphocytes."""


_LOOKS = {
    Kind.LYMPHOID: Look((28, 42), 150, 5.5, 1.1, 16, 0.8),
    Kind.STROMA: Look((8, 62), 115, 5, 3.5, 42, 0.15),
    Kind.GERMINAL: Look((26, 42), 95, 8.5, 1.25, 23, 0.25),
    Kind.SINUS: Look((16, 56), 85, 8, 1.6, 29, 0.3),
    Kind.LESION: Look((24, 52), 100, 10.5, 1.4, 27, 0.15),
}


def draw_section(
    rng: Generator, tiles: float, tile_px: int, tumour: bool
) -> tuple[Pixels, list[NDArray]]:
    """RGB with tissue in about `tiles` tiles, and each lesion's outline [N, 2] as x and y."""
    # Tiles on the rim are part glass, so the area drawn is less than the count asks for.
    area = max(tiles - 1.6 * tiles**0.5, 2)
    side, stretch = (area / _TISSUE_SHARE) ** 0.5, rng.uniform(0.85, 1.18)
    rows, cols = (-(-round(side * s) * tile_px // _MAP_PX) for s in (stretch, 1 / stretch))
    tile = tile_px / _MAP_PX
    kinds = _lay_out(rng, (rows, cols), tile, area)
    lesions = _add_lesions(rng, kinds, tile) if tumour else []
    return _photograph(rng, _stain(rng, kinds)), [(o + 0.5) * _MAP_PX for o in lesions]


def _field(rng: Generator, shape: tuple[int, ...], grain: float) -> NDArray[np.float32]:
    """Smooth noise of about unit variance, with features `grain` pixels wide."""
    coarse = rng.standard_normal([int(side / grain) + 2 for side in shape], np.float32)
    return np.asarray(cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC), np.float32)


def _blob(rng: Generator, kinds: Pixels, radius: float, roughness: float) -> NDArray[np.bool_]:
    """An irregular disc around a random point of the tissue."""
    y, x = np.unravel_index(rng.choice(np.flatnonzero(kinds)), kinds.shape)
    angle = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    waves = sum(np.sin(n * angle + rng.uniform(0, 7)) * rng.random() / n for n in range(2, 8))
    reach = radius * (1 + roughness * waves)
    outline = np.stack([x + reach * np.cos(angle), y + reach * np.sin(angle)], axis=1)
    disc = np.zeros_like(kinds)
    cv2.fillPoly(disc, [outline.astype(np.int32)], 1)
    return (disc > 0) & (kinds > 0)


def _lay_out(rng: Generator, shape: tuple[int, int], tile: float, tiles: float) -> Pixels:
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in shape)
    depth = -np.hypot(y[:, None], x) + 0.13 * _field(rng, shape, min(shape) / 4)
    depth += 0.025 * _field(rng, shape, tile / 2)
    capsule, rim = np.quantile(depth[::3, ::3], [1.06 - _TISSUE_SHARE, 1 - _TISSUE_SHARE])
    kinds = np.full(shape, Kind.LYMPHOID, np.uint8)
    kinds[_field(rng, shape, 1.8 * tile) > rng.uniform(0.6, 1.4)] = Kind.SINUS
    kinds[(abs(_field(rng, shape, 4 * tile)) < rng.uniform(0.05, 0.2)) | (depth < capsule)] = (
        Kind.STROMA
    )
    kinds[depth < rim] = Kind.GLASS
    for _ in range(rng.poisson(tiles / 35)):
        kinds[_blob(rng, kinds, tile * rng.uniform(0.6, 1.3), 0.15)] = Kind.GERMINAL
    for _ in range(rng.poisson(tiles / 30)):
        kinds[_blob(rng, kinds, tile * rng.uniform(0.3, 0.55), 0.4)] = Kind.ATYPICAL
    return kinds


def _add_lesions(rng: Generator, kinds: Pixels, tile: float) -> list[NDArray]:
    count = rng.integers(1, 4)
    area = np.count_nonzero(kinds) * rng.uniform(0.08, 0.28) / count
    radius = max((area / np.pi) ** 0.5, tile / 2)
    marked = np.any([_blob(rng, kinds, radius, 0.5) for _ in range(count)], axis=0)
    outlines = cv2.findContours(marked.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[
        0
    ]
    outlines = [cv2.approxPolyDP(outline, 0.7, closed=True) for outline in outlines]
    outlines = [outline for outline in outlines if cv2.contourArea(outline) > tile**2 / 20]
    # Painting from the outlines makes the annotation the exact truth.
    cv2.fillPoly(kinds, outlines, int(Kind.LESION))
    return [outline[:, 0] for outline in outlines]


def _stain(rng: Generator, kinds: Pixels) -> Pixels:
    """Haematoxylin, eosin and a spare channel [H, W, 3] for a map of kinds."""
    grade = rng.uniform(0.88, 1.15)
    lesion = _LOOKS[Kind.LESION]
    lesion = replace(lesion, radius=lesion.radius * grade, lymphocytes=rng.uniform(0.05, 0.35))
    looks = _LOOKS | {Kind.LESION: lesion, Kind.ATYPICAL: _LOOKS[Kind.LESION]}
    cytoplasm = np.zeros((len(Kind), 3), np.float32)
    for kind, look in looks.items():
        cytoplasm[kind, :2] = look.cytoplasm
    mottle = 1 + 0.2 * _field(rng, kinds.shape, 3) + 0.1 * _field(rng, kinds.shape, 40)
    mottle[_field(rng, kinds.shape, 2.5) > 1.5] = 0.15  # clefts between cells
    ground = cv2.convertScaleAbs(cytoplasm[kinds] * mottle[..., None])
    canvas = np.asarray(cv2.resize(ground, None, fx=_MAP_PX, fy=_MAP_PX), np.uint8)
    heading = 70 * _field(rng, kinds.shape, 90)
    for x, y in _scatter(rng, kinds, Kind.STROMA, 17).tolist():
        fibre = (x, y), (rng.uniform(30, 80), 3), float(heading[y // _MAP_PX, x // _MAP_PX])
        cv2.ellipse(canvas, fibre, (8, rng.uniform(15, 115), 0), cv2.FILLED)
    for kind, look in looks.items():
        centres = _scatter(rng, kinds, kind, look.spacing)
        angles = heading[centres[:, 1] // _MAP_PX, centres[:, 0] // _MAP_PX]
        _draw_nuclei(rng, canvas, centres, angles, look)
    return canvas


def _scatter(rng: Generator, kinds: Pixels, kind: Kind, spacing: float) -> NDArray:
    """Points [N, 2] as x and y, about `spacing` apart, wherever the map holds `kind`."""
    size = np.array(kinds.shape[::-1]) * _MAP_PX
    lattice = np.indices((size // spacing).astype(int)).reshape(2, -1).T + 0.5
    points = (
        ((lattice + rng.normal(0, 0.27, lattice.shape)) * spacing).clip(0, size - 1).astype(int)
    )
    return points[kinds[points[:, 1] // _MAP_PX, points[:, 0] // _MAP_PX] == kind]


def _draw_nuclei(
    rng: Generator, canvas: Pixels, centres: NDArray, angles: NDArray, look: Look
) -> None:
    count, small = len(centres), _LOOKS[Kind.LYMPHOID]
    lymphocyte = rng.random(count) < look.lymphocytes
    radii = np.where(lymphocyte, small.radius, look.radius) * rng.lognormal(0, 0.16, count)
    shades = np.where(lymphocyte, small.chromatin, look.chromatin) * rng.lognormal(0, 0.15, count)
    angles = angles + rng.normal(0, 60 / look.elongation**2, count)
    stretch = look.elongation**0.5
    columns = (centres, lymphocyte, radii, shades, angles)
    for centre, plain, radius, shade, angle in zip(*(c.tolist() for c in columns), strict=True):
        if plain:
            cv2.circle(canvas, centre, round(radius), (shade, 35, 0), cv2.FILLED)
            continue
        length, width = 2 * radius * stretch, 2 * radius / stretch
        cv2.ellipse(canvas, (centre, (length, width), angle), (shade * 1.25, 35, 0), cv2.FILLED)
        if width > 11:  # large nuclei are open, with a dark rim and a nucleolus
            inside = centre, (length - 5, width - 5), angle
            cv2.ellipse(canvas, inside, (shade * 0.75, 28, 0), cv2.FILLED)
            cv2.circle(canvas, centre, round(radius / 5), (150, 70, 0), cv2.FILLED)


def _photograph(rng: Generator, stains: Pixels) -> Pixels:
    """Beer and Lambert's law, with this slide's own dyes, lamp and focus."""
    height, width = stains.shape[:2]
    grain = cv2.convertScaleAbs(128 + 20 * _field(rng, (509, 509), 2.2))
    grain = cv2.copyMakeBorder(cv2.merge([grain] * 3), 0, height, 0, width, cv2.BORDER_WRAP)
    image = cv2.multiply(stains, grain[:height, :width], scale=1 / 128)
    image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.8, 1.2))
    dyes = np.array([[0.62, 0.16, 0], [0.80, 0.92, 0], [0.36, 0.42, 0]])
    dyes *= rng.lognormal(0, 0.05, (3, 3)) * rng.lognormal(0, 0.12, 3)
    lamp = rng.uniform(238, 246) + rng.uniform(-1, 1, 3)
    light = lamp * np.exp(-np.arange(256)[:, None, None] / _DENSITY_STEPS)
    return np.asarray(cv2.LUT(cv2.transform(image, dyes), light.astype(np.uint8)), np.uint8)
