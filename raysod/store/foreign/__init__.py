"""Other tools' feature files: readers for each container and tool, and a writer of TRIDENT's."""

from raysod.store.foreign.reading import (
    FeatureFile,
    describe_feature_file,
    list_feature_files,
    read_feature_file,
)
from raysod.store.foreign.trident import write_trident

__all__ = [
    "FeatureFile",
    "describe_feature_file",
    "list_feature_files",
    "read_feature_file",
    "write_trident",
]
