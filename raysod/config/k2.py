"""The K2 configurations to search. The defaults are the paper's 325."""

from typing import Annotated, Literal

from pydantic import Field

from raysod.config.base import Choices, Settings

MAX_MOTIFS, MAX_RADIUS = 255, 64


class K2Grid(Settings):
    k: Choices[Annotated[int, Field(ge=2, le=MAX_MOTIFS)]] = (10, 15, 20, 25, 30)
    """Numbers of motifs."""
    r: Choices[Annotated[int, Field(ge=0, le=MAX_RADIUS)]] = (0, 1, 2, 4, 8)
    """Window radii, in tiles."""
    importance: Choices[Literal["linear", "differential"]] = ("linear", "differential")
    """How motifs and pairs get their weights."""
    alpha: Choices[Annotated[float, Field(gt=0, le=1)]] = (0.01, 0.025, 0.05, 1.0)
    """Significance levels for differential importance; 1 means no test."""
    tau: Choices[Annotated[float, Field(ge=0)]] = (0.0, 1.0, 2.0)
    """Smallest log2 fold changes that differential importance keeps."""
    pseudocount: float = Field(1e-10, gt=0)
    """Added to both class means before their ratio is taken."""
    sample_size: int = Field(4500, ge=MAX_MOTIFS, le=1_000_000)
    """Embeddings on which the motifs are fitted."""
