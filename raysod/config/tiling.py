"""How a slide is cut into tiles."""

from typing import Literal

from pydantic import Field

from raysod.config.base import Settings


class Tissue(Settings):
    """Which tiles of the grid are kept."""

    detect: bool = True
    """Look for stained tissue. When false, a slide without a mask keeps every tile."""
    min_coverage: float = Field(default=0.15, gt=0, le=1)
    """The share of a tile that tissue, or the slide's mask, must cover."""
    min_colour: float = Field(default=0.025, gt=0, le=1)
    """How far tissue's colour is from that of the glass, in optical density. Lower keeps more."""
    min_fragment_um2: float = Field(default=2_500, ge=0)
    """A fragment of this area or more keeps its best tile, even if it covers too little of it."""
    max_gap_um: float = Field(default=50, ge=0, le=1_000)
    """Gaps up to this wide between strands of tissue count as tissue."""
    max_hole_um2: float = Field(default=20_000, ge=0)
    """Enclosed gaps up to this area count as tissue; a fat cell is about 8,000."""
    remove_pen: bool = True
    """Drop strokes and dots of blue, green and red ink. Tissue of those colours is kept."""


class Stain(Settings):
    """Stain normalisation, estimated once for each slide."""

    method: Literal["none", "macenko"] = "none"
    """`macenko` maps the slide's haematoxylin and eosin to fixed colours and strengths."""


class Tiling(Settings):
    """Everything that decides which pixels an encoder sees. A store records it."""

    tile_px: int = Field(default=224, ge=16, le=4096)
    """A tile's side, in pixels at `mpp`."""
    mpp: float = Field(default=0.5, ge=0.05, le=64)
    """Microns a pixel at which tiles are read; 0.5 is about 20×."""
    max_upsampling: float = Field(default=2.1, ge=1)
    """A slide whose pixels are more than this many times `mpp` is left out, not blown up."""
    apply_icc_profile: bool = False
    """Convert tiles to sRGB with the slide's ICC profile. Most published features do not."""
    tissue: Tissue = Tissue()
    """Which tiles of the grid are kept."""
    stain: Stain = Stain()
    """Stain normalisation; off by default."""
