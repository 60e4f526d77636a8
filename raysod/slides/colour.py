"""ICC profiles, and a check that a slide's samples were decoded in the right colour space."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image

from raysod.errors import SlideError
from raysod.slides.pixels import Pixels
from raysod.slides.samples import measure_background

_CHECKED_PIXEL_COUNT = 65_536


def build_srgb_converter(icc_profile: bytes) -> Callable[[Pixels], Pixels]:
    """Return a function from the profile's RGB to sRGB, with the profile's rendering intent."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(profile))
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(profile, srgb, "RGB", "RGB", intent)
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(
            f"its ICC profile is not a valid RGB profile: {error}; "
            "set `tiling.apply_icc_profile` to false"
        ) from error
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))


def check_colour_space(thumbnail: Pixels) -> None:
    """Refuse a slide whose glass has the colour that a wrong photometric tag gives to white.

    This catches the files in which neither the container nor the codestream tells the truth.
    """
    step = max(1, round((thumbnail.size / 3 / _CHECKED_PIXEL_COUNT) ** 0.5))
    pixels = thumbnail[::step, ::step].reshape(-1, 3)
    # Pure white is the fill for areas that were not scanned.
    pixels = pixels[pixels.min(axis=1) < 255]
    if not len(pixels):
        return
    red, green, blue = measure_background(pixels).astype(int).tolist()
    if red >= 200 and abs(green - 128) <= 5 and abs(blue - 128) <= 5:
        cause = "YCbCr samples are labelled as RGB"
    elif min(red, blue) >= 253 and abs(green - 122) <= 8:
        cause = "RGB samples are labelled as YCbCr"
    else:
        return
    raise SlideError(
        f"its colours are wrong: the background is RGB {red, green, blue}, as when {cause}; "
        "convert it again from the scanner's file"
    )
