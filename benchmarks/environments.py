"""A Python for each peer, installed from PyPI."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def peer_python(root: Path, package: str) -> Path:
    """It sees this environment's packages too, so both use one torch, unless the peer objects."""
    folder = root / package
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        own = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (own / "shared.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", package], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"
