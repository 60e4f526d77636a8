"""Streaming parts of slides through a pool of encoders, on Ray Data."""

import pickle
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import ray.data

from raysod.encoders.card import EncoderCard
from raysod.pipelines.capacity import Node, cpus, gpus, nodes_up, on_cpu_nodes, possible_nodes
from raysod.pipelines.embedder import CALLS_A_GPU, Embedder
from raysod.pipelines.part_reader import read_parts
from raysod.pipelines.parts import Part, bundle
from raysod.pipelines.run import Run
from raysod.pipelines.tasks import settle

_MOST_BLOCKS = 20_000
_PROCESS_BYTES = 1 << 30
_REPLAYS = 50
"""A part is replayed when a slide crashes its actor, which may be the slide queued before it, and
again and again until Ray has noticed that a node is lost."""
_STALL_S = 3600


@dataclass(frozen=True)
class Pool:
    actors: int
    cpus: int
    """For each actor. GPU actors reserve none, so that readers can run even on one core."""
    gpus: int

    @classmethod
    def sized(cls, nodes: Sequence[Node], work: int, weight_bytes: int) -> Pool:
        """One core an actor is fastest, as long as the copies of the models fit in memory."""
        if gpus(nodes):
            return cls(min(gpus(nodes), work), 0, 1)
        each = _PROCESS_BYTES + 2 * weight_bytes
        room = sum(
            min(node.cpus, int(node.memory // each)) if node.memory else node.cpus for node in nodes
        )
        actors = max(1, min(room, work))
        widest = max(node.cpus for node in nodes)
        return cls(actors, max(1, min(cpus(nodes) // actors, widest)), 0)

    def strategy(self, up: Sequence[Node]) -> ray.data.ActorPoolStrategy:
        """It starts on the nodes that are `up`, grows with the backlog, and outlives lost nodes."""
        now = gpus(up) if self.gpus else sum(node.cpus // (self.cpus or 1) for node in up)
        calls = 1 if self.cpus else CALLS_A_GPU
        return ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=max(1, min(now, self.actors)),
            max_size=self.actors,
            max_concurrent_calls_per_actor=calls,
            enable_true_multi_threading=calls > 1,
            # Ray adds an actor only while over 1.75 times as many are queued as can run.
            max_tasks_in_flight_per_actor=2 * calls,
        )


def embed_parts(
    run: Run, parts: list[Part], cards: Mapping[str, EncoderCard], precision: str
) -> None:
    context = ray.data.DataContext.get_current().copy()
    context.execution_no_progress_timeout_s = _STALL_S
    files = [c.location.folder / name for c in cards.values() for name in c.location.weights]
    job, items = run.job, bundle(parts)
    pool = Pool.sized(possible_nodes(), len(items), sum(file.stat().st_size for file in files))
    marks = run.work / f"marks-{uuid.uuid4().hex}"
    with (
        ray.data.DataContext.current(context),
        run.terminal.progress("Embedding", sum(len(p.grid) for p in parts), "tiles") as advance,
    ):
        stream: Any = ray.data.from_items(items, override_num_blocks=min(len(items), _MOST_BLOCKS))
        # A CPU encoder is far slower than its reading, and a pool on every core would leave none
        # for readers; there, each actor reads for itself.
        if not pool.cpus:
            stream = stream.map_batches(
                read_parts,
                fn_args=(job.tiling, marks),
                batch_size=None,
                batch_format="pyarrow",
                max_retries=_REPLAYS,
                **on_cpu_nodes(),
            )
        stream = stream.map_batches(
            Embedder,
            fn_constructor_args=(cards, job.tiling, precision, marks, pool.cpus or 1),
            batch_size=1,
            batch_format="pyarrow",
            compute=pool.strategy(nodes_up()),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            max_task_retries=_REPLAYS,
        )
        for batch in stream.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for report in batch["report"].to_pylist():
                slide_id, tiles, error = pickle.loads(report)
                settle(run, slide_id, error)
                advance(tiles)
