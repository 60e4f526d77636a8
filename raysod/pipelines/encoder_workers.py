"""One encoder's training on Ray Train: its workers, checkpoints and progress."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from raysod.encoders.trained import save_trained
from raysod.encoders.training.plan import Plan
from raysod.errors import InputError
from raysod.pipelines.board import Board
from raysod.pipelines.capacity import Node, gang_nodes, possible_nodes
from raysod.pipelines.ray_train import POLL_S, fitting
from raysod.pipelines.terminal import Terminal

_STATE, _STEPS = "state.safetensors", "steps"
_MOST_READERS = 16


@dataclass(frozen=True)
class Team:
    workers: int
    cpus: float
    """For each worker."""
    gpu: bool

    @classmethod
    def sized(cls, nodes: Sequence[Node], asked: int | None, batch_size: int) -> Team:
        """One worker for each GPU, or else one with a node's cores, unless a number is `asked`."""
        shapes = [(node.cpus, node.gpus) for node in nodes]
        gpus = sum(count for _, count in shapes)
        if asked and 0 < gpus < asked:
            raise InputError(f"training.workers is {asked}, and each needs one of the {gpus} GPUs")
        workers = max(n for n in range(1, (asked or gpus or 1) + 1) if batch_size % n == 0)
        if gpus:
            spare = min(cores // count for cores, count in shapes if count)
            return cls(workers, min(spare, _MOST_READERS), True)
        for each in range(max(cores for cores, _ in shapes), 0, -1):
            if sum(cores // each for cores, _ in shapes) >= workers:
                return cls(workers, each, False)
        # More workers than cores take turns. With no cores at all, ask the autoscaler for some.
        return cls(workers, 0 if any(cores for cores, _ in shapes) else 1, False)


@dataclass(frozen=True)
class Assignment:
    """Train by `plan`, and save the encoder with `record` in `folder`.

    `checkpoints` must be named after all that decides the training: Ray Train carries on from
    whatever it finds there.
    """

    plan: Plan
    record: dict[str, Any]
    folder: Path
    checkpoints: Path
    checkpoint_every_s: float


def train_on_ray(assignment: Assignment, workers: int | None, terminal: Terminal) -> None:
    plan, title = assignment.plan, f"Training {assignment.folder.name}"
    team = Team.sized(possible_nodes() if workers else gang_nodes(), workers, plan.batch_size)
    where = f"{team.workers} {'GPU' if team.gpu else 'CPU'} worker{'s' * (team.workers > 1)}"
    terminal.say(
        f"{title} on {where}: {plan.settings.epochs:,} epochs of {plan.examples_per_epoch:,}"
        f" {'triplets' if plan.triplets else 'tiles'} from {len(plan.slides):,} slides"
    )
    board = Board()
    work = partial(_work, assignment, max(1, int(team.cpus)), board)
    resources = {"CPU": team.cpus} | ({"GPU": 1} if team.gpu else {})
    with board, fitting(work, team.workers, resources, assignment.checkpoints) as running:
        while not board.read(_STEPS):
            if not running() and not board.read(_STEPS):
                return
        done = board.read(_STEPS)[0]
        if done:
            terminal.say(f"{title}: carrying on from step {done:,} of {plan.steps:,}")
        with terminal.progress(title, plan.steps - done, "steps") as advance:
            going = True
            while going:
                going = running()
                # A restarted worker repeats steps, which the bar has already counted.
                step = max(done, board.read(_STEPS)[1])
                advance(step - done)
                done = step


def _work(assignment: Assignment, threads: int, board: Board) -> None:
    """The first worker posts the step from which it began, and the one it is at."""
    import torch
    from ray import train
    from ray.train.torch import get_device

    from raysod.encoders.training.trainer import Trainer

    device, leads = get_device(), train.get_context().get_world_rank() == 0
    # On a GPU the cores read; on a CPU they compute.
    torch.set_num_threads(threads if device.type == "cpu" else 1)
    trainer = Trainer(assignment.plan, str(device), readers=1 if device.type == "cpu" else threads)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            trainer.load(Path(folder, _STATE))
    first = trainer.step

    def show() -> float:
        if leads:
            board.post(_STEPS, [first, trainer.step])
        return time.monotonic()

    shown = saved = show()
    for loss in trainer.run():
        if time.monotonic() - shown > POLL_S:
            shown = show()
        # Workers must report together, so one clock decides for all.
        due = torch.tensor(time.monotonic() - saved > assignment.checkpoint_every_s, device=device)
        torch.distributed.broadcast(due, src=0)
        if due:
            trainer.faults()
            with TemporaryDirectory() as folder:
                if leads:
                    trainer.save(Path(folder, _STATE))
                checkpoint = train.Checkpoint.from_directory(folder) if leads else None
                train.report({"step": trainer.step, "loss": loss}, checkpoint)
            saved = time.monotonic()
    record, faults = assignment.record, trainer.faults()
    if leads:
        outcome = {"losses": trainer.losses, "left_out": record["left_out"] | faults}
        save_trained(assignment.folder, trainer.weights(), record | outcome)
    show()
