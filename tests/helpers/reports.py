"""What the tests of the report and of its page share."""

import os
import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


EVERY_FIGURE = {
    *("final-scores", "curves-round-1", "curves-round-2", "eem-against-time", "lr-finder"),
    "curves",
    *("gap-by-band", "gap-by-noise", "leak-by-distance", "op-confusion", "leak-against-eem"),
    *("cubes-by-op", "hsvmix-by-hue-gap", "cubes-by-hue-gap"),
}


HOSTILE = "=1+1</script><img src=x onerror=alert(1)><b>$x$%{y}&amp;"


needs_browser = pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="no Chromium")
