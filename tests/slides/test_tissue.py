"""Scenes are 20 × 14 tiles of 112 µm, drawn at 3.5 µm/px and saved as JPEG."""

import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.slides import open_slide, plan_tiles
from tests.slides import writers
from tests.slides.pictures import GLASS, glass, tissue

PX, MPP, COLS, ROWS = 32, 3.5, 20, 14
WIDTH, HEIGHT = COLS * PX, ROWS * PX
DENSE = tissue(WIDTH, HEIGHT, grain=3)
PENS = {
    "black": (30, 30, 34),
    "faded-black": (105, 105, 118),
    "blue": (40, 70, 165),
    "navy": (25, 25, 130),
    "pure-blue": (0, 0, 255),
    "sky": (130, 175, 225),
    "green": (40, 130, 80),
    "teal": (30, 120, 130),
    "faded-green": (150, 205, 165),
    "red": (205, 35, 45),
    "light-red": (225, 70, 70),
}
STAINS = {
    "dab": (150, 110, 70),
    "counterstain": (175, 180, 210),
    "blued-counterstain": (125, 145, 195),
    "blood": (195, 45, 95),
    "lymphoid": (55, 25, 105),
    "blue-lymphoid": (75, 72, 155),
    "salmon-eosin": (230, 120, 130),
    "saffron": (238, 165, 100),
}


def block(top, left, bottom, right):
    return {(row, col) for row in range(top, bottom) for col in range(left, right)}


def paint(image, cells, source=DENSE):
    for row, col in cells:
        where = slice(row * PX, (row + 1) * PX), slice(col * PX, (col + 1) * PX)
        image[where] = np.broadcast_to(source, image.shape)[where]
    return image


def faded(share, towards=GLASS):
    return (share * DENSE + (1 - share) * np.array(towards)).astype(np.uint8)


def found(folder, image, mask=None, **settings):
    with open_slide(writers.write_tiff(folder / "a.tif", [image], MPP)) as slide:
        grid = plan_tiles(slide, Tiling(tile_px=PX, mpp=MPP, tissue=settings), mask)
    assert (grid.mpp, grid.width, grid.height) == (pytest.approx(MPP), *image.shape[1::-1])
    cells = list(zip((grid.y / PX).tolist(), (grid.x / PX).tolist(), strict=True))
    assert cells == sorted(cells)
    return set(cells)


SECTION, OTHER = block(2, 2, 9, 8), block(3, 11, 12, 18)


@pytest.mark.parametrize(
    "colour", [GLASS, (255, 255, 255), (225, 221, 228), (236, 232, 214), (205, 214, 222)]
)
def test_pale_tissue_is_kept_beside_dark_on_any_glass(tmp_path, colour):
    image = paint(glass(WIDTH, HEIGHT, colour), SECTION)
    pale = (faded(0.15, (255, 255, 255)) * (np.array(colour) / 255)).astype(np.uint8)
    assert found(tmp_path, paint(image, OTHER, pale)) == SECTION | OTHER


@pytest.mark.parametrize("source", [DENSE, faded(0.2), (236, 218, 230), (70, 30, 110)])
def test_a_crop_with_no_glass_is_all_tissue(tmp_path, source):
    image = paint(glass(WIDTH, HEIGHT), block(0, 0, ROWS, COLS), source)
    assert found(tmp_path, image) == block(0, 0, ROWS, COLS)


def test_a_rim_of_glass_is_not_mistaken_for_a_hole(tmp_path):
    inside = block(0, 0, ROWS, COLS) - {(0, 0)}
    assert found(tmp_path, paint(glass(WIDTH, HEIGHT), inside)) == inside


@pytest.mark.parametrize(
    "colour",
    STAINS.values(),
    ids=STAINS,
)
def test_other_colours_of_tissue_are_not_ink(tmp_path, colour):
    shade = 0.7 + 0.6 * DENSE[..., 1:2] / 210
    source = (np.array(GLASS) * (np.array(colour) / GLASS) ** shade).astype(np.uint8)
    assert found(tmp_path, paint(glass(WIDTH, HEIGHT), SECTION, source)) == SECTION


def test_fat_is_kept(tmp_path):
    # Walls 2 µm thick around empty cells 100 µm wide, drawn at four times the size.
    net = Image.new("RGB", (4 * WIDTH, 4 * HEIGHT), GLASS)
    for row, col in np.ndindex(19, 24):
        x, y = 114 * (col + row % 2 / 2), 99 * row
        ImageDraw.Draw(net).regular_polygon((x, y, 66), 6, 30, outline=(215, 140, 185), width=1)
    kept = found(tmp_path, paint(glass(WIDTH, HEIGHT), OTHER, np.asarray(net.reduce(4))))
    assert block(4, 12, 11, 17) <= kept <= OTHER


def test_a_lumen_larger_than_a_fat_cell_stays_empty(tmp_path):
    ring = OTHER - block(5, 13, 8, 16)
    assert found(tmp_path, paint(glass(WIDTH, HEIGHT), ring)) == ring


def test_a_tiny_fragment_keeps_a_tile_but_dust_does_not(tmp_path):
    image = glass(WIDTH, HEIGHT)
    image[88:106, 88:106] = DENSE[:18, :18]  # 63 µm wide, on the corner of four tiles
    image[300:304, 300:304] = DENSE[:4, :4]
    assert found(tmp_path, image) == {(3, 3)}


def _with_ring(image, colour):
    stroke = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(stroke).arc((330, 40, 620, 420), 200, 130, fill=255, width=60)
    cover = np.asarray(stroke.filter(ImageFilter.GaussianBlur(4)))[..., None] / 255
    cover = cover * (0.85 + 0.3 * DENSE[..., 1:2] / 210)
    return (image * (np.clip(colour, 1, GLASS) / GLASS) ** cover).astype(np.uint8)


@pytest.mark.parametrize("pen", PENS)
def test_pen_is_dropped(tmp_path, pen):
    image = _with_ring(paint(glass(WIDTH, HEIGHT), SECTION), PENS[pen])
    assert found(tmp_path, image) == SECTION


def test_tissue_that_a_pen_touches_is_kept_up_to_the_stroke(tmp_path):
    touched = block(6, 2, 9, 18)
    image = _with_ring(paint(glass(WIDTH, HEIGHT), touched), PENS["green"])
    assert block(6, 2, 9, 10) | block(6, 13, 9, 17) <= found(tmp_path, image) <= touched


def test_pen_is_kept_when_removal_is_off(tmp_path):
    image = paint(glass(WIDTH, HEIGHT), block(5, 2, 7, 18), PENS["blue"])
    assert found(tmp_path, paint(image.copy(), block(10, 2, 13, 8))) == block(10, 2, 13, 8)
    assert found(tmp_path, image, remove_pen=False) == block(5, 2, 7, 18)


PEN_COLOURED_STAINS = {
    "aniline-blue": (60, 95, 180),
    "light-green": (70, 160, 140),
    "alcian-blue": (90, 180, 215),
    "prussian-blue": (25, 50, 130),
    "methyl-green": (120, 190, 150),
    "erythrocytes": (200, 40, 45),
    "dark-green": (20, 60, 55),
}


def make_stained_tissue(colour):
    """Return tissue of one hue whose optical density varies half as much as real H&E's does."""
    concentration = 0.4 + 1.2 * DENSE[..., 1:2] / 210
    return (np.array(GLASS) * (np.array(colour) / GLASS) ** concentration).astype(np.uint8)


@pytest.mark.parametrize("stain", PEN_COLOURED_STAINS)
def test_tissue_with_the_colour_of_a_pen_is_kept(tmp_path, stain):
    # A needle core has the shape of a stroke, and a fragment that of a dot.
    core, fragment = block(11, 1, 13, 19), block(2, 11, 7, 16)
    image = paint(glass(WIDTH, HEIGHT), SECTION)
    paint(image, core | fragment, make_stained_tissue(PEN_COLOURED_STAINS[stain]))
    assert found(tmp_path, image) == SECTION | core | fragment


@pytest.mark.parametrize("stain", ["alcian-blue", "erythrocytes"])
@pytest.mark.parametrize("enclosed", [True, False])
def test_a_pool_of_mucin_or_blood_is_kept_without_texture(tmp_path, stain, enclosed):
    pool = block(5, 12, 10, 17)
    image = paint(glass(WIDTH, HEIGHT), OTHER if enclosed else set())
    paint(image, pool, PEN_COLOURED_STAINS[stain])
    assert found(tmp_path, image) == (OTHER if enclosed else pool)


@pytest.mark.parametrize("section", [SECTION, block(6, 2, 9, 11)], ids=["apart", "touching"])
def test_pen_is_dropped_beside_tissue_of_the_same_colour(tmp_path, section):
    image = paint(glass(WIDTH, HEIGHT), section, make_stained_tissue(PENS["blue"]))
    image = paint(image, block(1, 11, 13, 13), PENS["blue"])
    assert {cell for cell in section if cell[1] < 10} <= found(tmp_path, image) <= section


def test_a_dot_of_ink_is_dropped(tmp_path):
    image = Image.fromarray(paint(glass(WIDTH, HEIGHT), SECTION))
    ImageDraw.Draw(image).circle((470, 220), 110, PENS["green"])
    assert found(tmp_path, np.asarray(image)) == SECTION


def test_tissue_under_a_stroke_is_dropped_with_it(tmp_path):
    section, stroke = block(5, 2, 13, 18), block(0, 9, 14, 11)
    image = paint(glass(WIDTH, HEIGHT), section)
    paint(image, stroke, (image * (np.array(PENS["teal"]) / GLASS)).astype(np.uint8))
    paint(image, block(0, 0, 1, 20), PENS["teal"])
    assert section - block(0, 8, 14, 12) <= found(tmp_path, image) <= section - stroke


@pytest.mark.parametrize("colour", [(0, 0, 0), (14, 9, 16), (120, 120, 120), (255, 255, 255)])
def test_borders_and_shadows_are_dropped(tmp_path, colour):
    image = np.full((HEIGHT, WIDTH, 3), colour, np.uint8)
    image[37:400, 45:-150] = glass(WIDTH, HEIGHT, (228, 224, 230))[37:400, 45:-150]
    assert found(tmp_path, paint(image, SECTION)) == SECTION


@pytest.mark.parametrize("pen", [None, "blue"])
def test_a_slide_without_tissue_says_so(tmp_path, pen):
    lamp = np.linspace(0.9, 1, WIDTH)[:, None]
    image = (glass(WIDTH, HEIGHT, (240, 235, 241)) * lamp).astype(np.uint8)
    with pytest.raises(SlideError, match=r"a.tif: no tissue was found.*mask"):
        found(tmp_path, _with_ring(image, PENS[pen]) if pen else image)


def test_coverage_is_a_setting(tmp_path):
    image = paint(glass(WIDTH, HEIGHT), SECTION)
    image[2 * PX : 9 * PX, 8 * PX : 8 * PX + 12] = DENSE[: 7 * PX, :12]
    assert found(tmp_path, image) == block(2, 2, 9, 9)
    assert found(tmp_path, image, min_coverage=0.75) == SECTION


def _marks(cell_px, value=1):
    cells = np.zeros((ROWS, COLS), np.uint8)
    cells[tuple(np.array(sorted(OTHER)).T)] = value
    size = round(COLS * cell_px), round(ROWS * cell_px)
    return np.asarray(Image.fromarray(cells).resize(size, Image.NEAREST))


def write_palette_mask(path, file_format, labels, **options):
    """Write a label image in which index 0 is displayed as white, and index 1 as black."""
    image = Image.fromarray(labels)
    image.putpalette([255, 255, 255, 0, 0, 0, 200, 0, 0])
    image.save(path, file_format, **options)


def _sparse(path, marks):
    tiles = (marks[y : y + 64, x : x + 64] for y in range(0, 448, 64) for x in range(0, 640, 64))
    tiles = (zlib.compress(tile.tobytes()) if tile.any() else b"" for tile in tiles)
    tifffile.imwrite(path, tiles, shape=marks.shape, dtype="u1", tile=(64, 64), compression="zlib")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: Image.fromarray(_marks(1, 255)).save(path, "PNG"),
        lambda path: Image.fromarray(_marks(13.3)).save(path, "PNG"),
        lambda path: Image.fromarray(_marks(50) > 0).save(path, "PNG"),
        lambda path: Image.fromarray(_marks(4) > 0).save(path, "TIFF"),
        lambda path: Image.fromarray(_marks(4)[..., None] * np.uint8([0, 9, 0])).save(path, "PNG"),
        lambda path: Image.fromarray(np.dstack([_marks(4) | 9, _marks(4, 255)])).save(path, "PNG"),
        lambda path: tifffile.imwrite(path, _marks(3) > 0),
        lambda path: tifffile.imwrite(path, _marks(3).astype(np.uint16)),
        lambda path: tifffile.imwrite(path, _marks(3).astype(np.float32)),
        lambda path: _sparse(path, _marks(PX, 2)),
        lambda path: write_palette_mask(path, "PNG", _marks(4)),
        lambda path: write_palette_mask(path, "TIFF", _marks(4)),
        lambda path: write_palette_mask(path, "PNG", _marks(4) + 1, transparency=1),
    ],
)
def test_a_mask_at_any_scale_replaces_detection(tmp_path, write):
    write(tmp_path / "mask")
    assert found(tmp_path, paint(glass(WIDTH, HEIGHT), SECTION), tmp_path / "mask") == OTHER


def test_a_two_colour_palette_that_contradicts_its_indices_is_refused(tmp_path):
    mask = Image.fromarray(_marks(4))
    mask.putpalette([255, 255, 255, 0, 0, 0])
    mask.save(tmp_path / "mask.png")
    with pytest.raises(SlideError, match="white at index 0 and black at index 1"):
        found(tmp_path, DENSE, tmp_path / "mask.png")


def test_a_coarse_mask_does_not_leak(tmp_path):
    board = np.indices((ROWS, COLS)).sum(axis=0) % 2 > 0
    Image.fromarray(board).save(tmp_path / "mask.png")
    assert found(tmp_path, DENSE, tmp_path / "mask.png") == set(map(tuple, np.argwhere(board)))


def test_a_mask_covers_the_ragged_edge_too(tmp_path):
    marks = np.pad(_marks(PX), [(0, 28), (0, 20)])
    Image.fromarray(marks[::4, ::4]).save(tmp_path / "mask.png")
    assert found(tmp_path, glass(WIDTH + 20, HEIGHT + 28), tmp_path / "mask.png") == OTHER


@pytest.mark.parametrize(
    ("marks", "kind", "cause"),
    [
        (_marks(4).T, "PNG", "not the shape of its slide"),
        (_marks(4, 0), "PNG", "covers no tile"),
        (_marks(4, 255), "JPEG", "save it as PNG"),
        (None, None, "No such file"),
    ],
)
def test_a_mask_that_cannot_be_right(tmp_path, marks, kind, cause):
    if kind:
        Image.fromarray(marks).save(tmp_path / "mask", kind)
    with pytest.raises(SlideError, match=f"a.tif: .*mask.*{cause}"):
        found(tmp_path, DENSE, tmp_path / "mask")


def test_real_breast_section_against_its_published_patches(shared):
    labels = np.asarray(Image.open(shared / "data/annotations/idc-14082-mask.png").convert("L"))
    with open_slide(shared / "data/slides/idc-14082.png", mpp=4) as slide:
        grid = plan_tiles(slide, Tiling(tile_px=50, mpp=4))
    patches = np.asarray(Image.fromarray(labels).resize((58, 47), Image.NEAREST))
    kept = np.zeros(patches.shape, bool)
    kept[grid.y // 50, grid.x // 50] = True
    assert kept[patches == 255].all()
    assert kept[patches > 0].mean() > 0.97
    assert not kept[patches == 0].any()
