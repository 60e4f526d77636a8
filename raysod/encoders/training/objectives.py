"""What each encoder is trained to do: the views that it sees of a batch, and its loss on them."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from raysod.config.encoders import SimclrTraining, Tile2VecTraining
from raysod.encoders.backbones.own import RESNET_WIDTH, build
from raysod.encoders.training.augment import Draw, mild_view, reorient, strong_view
from raysod.encoders.training.plan import Plan


def triplet_loss(embeddings: Tensor, margin: float, norm_penalty: float) -> Tensor:
    """`embeddings` is [3, N, D]: anchors, neighbours and distant tiles."""
    anchors, neighbours, distant = embeddings
    hinge = F.triplet_margin_loss(anchors, neighbours, distant, margin=margin)
    return hinge + norm_penalty * embeddings.norm(dim=2).sum(0).mean()


def contrastive_loss(projections: Tensor, temperature: float) -> Tensor:
    """NT-Xent. `projections` is [2, N, D]: each view must pick its twin out of all the others."""
    views = F.normalize(projections.flatten(0, 1), dim=1)
    logits = (views @ views.T / temperature).fill_diagonal_(-torch.inf)
    twins = torch.arange(len(views), device=views.device).roll(len(views) // 2)
    return F.cross_entropy(logits, twins)


def _from_all_workers(projections: Tensor) -> Tensor:
    """[2, N, D] to [2, N × workers, D], so that a tile's negatives are the whole batch."""
    if not dist.is_initialized():
        return projections
    workers = dist.get_world_size()
    parts = [torch.empty_like(projections) for _ in range(workers)]
    dist.all_gather(parts, projections.detach().contiguous())
    # Each worker's gradient covers only its own tiles, and they are averaged rather than summed.
    parts[dist.get_rank()] = projections.detach() + workers * (projections - projections.detach())
    return torch.cat(parts, dim=1)


class Objective(nn.Module):
    """An encoder, with any layers that only its training needs."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.settings = plan.settings
        self.encoder = build(plan.recipe, plan.settings.model_dump(), len(plan.classes), plan.seed)
        # A triplet is from one slide, so its differences in colour are tissue's and must be kept.
        self._view: Callable[[Tensor, Draw], Tensor] = reorient if plan.triplets else mild_view
        self._repeats = 1
        if isinstance(self.settings, SimclrTraining):
            self._view, self._repeats = strong_view, 2
            self.projector = nn.Sequential(
                nn.Linear(RESNET_WIDTH, RESNET_WIDTH, bias=False),
                nn.BatchNorm1d(RESNET_WIDTH),
                nn.ReLU(),
                nn.Linear(RESNET_WIDTH, self.settings.projection),
            )

    def views(self, tiles: Tensor, draw: Draw) -> Tensor:
        """uint8 [N, tiles an example, S, S, 3] to float [views × N, 3, S, S], view after view."""
        images = tiles.float().permute(1, 0, 4, 2, 3)
        return torch.cat([self._view(each, draw) for each in [*images] * self._repeats])

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """The loss on normalised views, [views × N, 3, S, S], whose slides have `labels` [N]."""
        embeddings = self.encoder(pixels)["embedding"].float()
        with torch.autocast(pixels.device.type, enabled=False):
            if isinstance(self.settings, Tile2VecTraining):
                triplets = embeddings.unflatten(0, (3, -1))
                return triplet_loss(triplets, self.settings.margin, self.settings.norm_penalty)
            if isinstance(self.settings, SimclrTraining):
                pairs = _from_all_workers(self.projector(embeddings).unflatten(0, (2, -1)))
                return contrastive_loss(pairs, self.settings.temperature)
            return F.cross_entropy(self.encoder.get_submodule("head")(embeddings), labels)
