"""Embed slides with LazySlide at its defaults, and print when each slide ended and its tiles.

python with_lazyslide.py TIMM_MODEL WEIGHTS SLIDE...
"""

import sys
import time

import lazyslide as zs
from lazyslide_models import TimmModel
from wsidata import open_wsi

if __name__ == "__main__":
    model = TimmModel(sys.argv[1], pretrained_cfg_overlay={"file": sys.argv[2]})
    for path in sys.argv[3:]:
        slide = open_wsi(path)
        zs.pp.find_tissues(slide)
        zs.pp.tile_tissues(slide, 224, mpp=0.5)
        found = zs.tl.feature_extraction(slide, model, key_added="found", return_features=True)
        print("EMBEDDED", time.time(), len(found), flush=True)
