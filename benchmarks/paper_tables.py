"""A grid search's equivalents of the Prospectors paper's Tables 2 and 3, in Markdown.

python -m benchmarks.paper_tables RUN_FOLDER
"""

import sys

import pandas as pd

import raysod
from raysod.metrics.confusion import THRESHOLDED

ADAPTIVE = ("precision", "balanced_accuracy", "mcc")


def table(header: list[str], rows: dict[str, list[str]]) -> None:
    lines = [["Method", *header], ["---"] * (len(header) + 1)]
    lines += [[name, *cells] for name, cells in rows.items()]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def with_stability(row: pd.Series, metric: str, suffix: str = "") -> str:
    return f"{row[f'test_{metric}{suffix}']:.3f} ({row[f'test_{metric}_stability']:.2f})"


def main() -> None:
    results = raysod.open_result(sys.argv[1]).results
    families = {f"`{e}` {kind}": rows for (kind, e), rows in results.groupby(["kind", "encoder"])}
    families = dict(sorted(families.items(), key=lambda family: family[0].endswith("k2")))

    def best(rows: pd.DataFrame, column: str) -> pd.Series:
        return rows.loc[rows[column].idxmax()]

    header = [metric.replace("_", " ") for metric in THRESHOLDED]
    for chooser, suffix in (("val_{}", ""), ("test_{}_optimistic", "_optimistic")):
        table(
            header,
            {
                name: [
                    with_stability(best(rows, chooser.format(m)), m, suffix) for m in THRESHOLDED
                ]
                for name, rows in families.items()
            },
        )
    columns = ["ap", "auroc", "auprc", "dispersal", "slide_auroc"]
    table(
        [metric.replace("_", " ") for metric in (*ADAPTIVE, *columns)],
        {
            name: [
                f"{row[f'test_adaptive_{m}']:.2f} / {row[f'test_adaptive_backward_{m}']:.2f}"
                for m in ADAPTIVE
            ]
            + [f"{row[f'test_{column}']:.3f}" for column in columns]
            for name, row in ((name, best(rows, "val_ap")) for name, rows in families.items())
        },
    )


if __name__ == "__main__":
    main()
