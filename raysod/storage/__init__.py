"""One file-system layer for folders on disk and for `s3://` and `gs://` addresses."""
