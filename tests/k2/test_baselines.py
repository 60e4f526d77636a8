from types import SimpleNamespace

import pytest

from raysod.config.jobs import GridSearchJob
from raysod.pipelines.k2_sprites import list_baselines


@pytest.mark.parametrize(
    ("library", "prompts", "expected"),
    [
        ("open_clip", None, []),
        ("transformers", None, []),
        ("open_clip", ("benign", "carcinoma"), ["probability"]),
        ("raysod", None, ["probability"]),
    ],
)
def test_only_the_zero_shot_baseline_requires_prompts(library, prompts, expected):
    card = SimpleNamespace(library=library, baselines=("probability",))
    assert list_baselines(card, GridSearchJob().model_copy(update={"prompts": prompts})) == expected
