import json
import subprocess
import sys
from pathlib import Path

import pytest

from raysod.config.tiling import Tiling
from raysod.errors import SlideError
from raysod.slides import open_slide, plan_tiles
from tests.slides.giant import write_giant

USE = """
import json, re, sys
from pathlib import Path
from raysod.config.tiling import Tiling
from raysod.slides import open_slide, plan_tiles, read_tiles, split_grid

with open_slide(sys.argv[1]) as slide:
    grid = plan_tiles(slide, Tiling())
    last = read_tiles(slide, grid.take(split_grid(grid, 1024)[-1]), Tiling())
box = [int(edge) for edge in (grid.x.min(), grid.y.min(), grid.x.max() + 224, grid.y.max() + 224)]
peak = re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]
print(json.dumps([box, len(grid), last.mean(), int(peak) / 1024]))
"""


@pytest.fixture(scope="module")
def giant(tmp_path_factory):
    path = tmp_path_factory.mktemp("giant") / "a.tif"
    return path, write_giant(path, scales=(1,))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's memory figures")
def test_20_gigapixels_in_one_level_are_planned_and_read_in_bounded_memory(giant):
    path, tissue = giant
    output = subprocess.check_output([sys.executable, "-c", USE, path])
    box, tiles, brightness, megabytes = json.loads(output)
    assert box == pytest.approx(tissue, abs=224)
    assert tiles == pytest.approx((10_240 / 224) ** 2, rel=0.05)
    assert 130 < brightness < 165
    assert megabytes < 700


def test_a_grid_past_the_limit_is_refused_at_once(giant):
    with open_slide(giant[0]) as slide, pytest.raises(SlideError, match="over the limit"):
        plan_tiles(slide, Tiling(tile_px=16))
