"""Files for other programs, made from the selected method's maps."""

from pydantic import Field

from raysod.config.base import Settings


class Exports(Settings):
    """Which files are written for each slide that has a map."""

    lesions: bool = True
    """`lesions.csv`: every lesion with its score, position and size."""
    geojson: bool = True
    """`lesions/<slide>.geojson`: the lesions' outlines, which QuPath imports in place."""
    png: bool = True
    """`heatmaps/<slide>.png`: the map laid over a picture of the slide."""
    png_px: int = Field(2048, ge=64, le=8192)
    """The longer side of those pictures, at most."""
    tiff: bool = False
    """`heatmaps/<slide>.tif`: the map alone, as a pyramidal TIFF."""
    camelyon: bool = False
    """`detections/<slide>.csv`: the map's peaks, in the form that CAMELYON16 scores."""
