"""What `make ARCH=arm64` leaves."""

from pathlib import Path

from tests.support.tools import REPO, missing

DIST = REPO / "dist/arm64"


def need_arm64(pattern: str) -> Path:
    return next(DIST.glob(pattern), None) or missing(f"dist/arm64/{pattern}, from `make test-arm64`")
