"""Numbers that workers post for the driver's progress bar, with no disk in common."""

import json
import uuid
from typing import Any

from ray.experimental import internal_kv


class Board:
    def __init__(self) -> None:
        self._prefix = f"raysod-{uuid.uuid4().hex}-"

    def post(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(self._prefix + key, json.dumps(value))

    def read(self, key: str) -> Any:
        """None until something is posted."""
        return json.loads(internal_kv._internal_kv_get(self._prefix + key) or "null")

    def __enter__(self) -> Board:
        return self

    def __exit__(self, *_: object) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True)
