"""The 216 colors: six levels a channel, indexed 36r + 6g + b and named like `cf60`."""

import itertools
from typing import Any

from colorscout.errors import UserError

LEVEL_COUNT = 6
COLOR_COUNT = LEVEL_COUNT**3
COLOR_NAMES = tuple("c" + "".join(digits) for digits in itertools.product("0369cf", repeat=3))


def parse_color(name: str) -> int:
    """Return the index of a color such as `cf60` or `#f60`, in any letter case."""
    try:
        return COLOR_NAMES.index(name.lower().replace("#", "c"))
    except ValueError:
        raise UserError(
            f"{name!r} is not a color; write c and three of the digits 0, 3, 6, 9, c, f, as in cf60"
        ) from None


def project_cube(red: Any, green: Any, blue: Any) -> tuple[Any, Any]:
    """Return a color's (x, y) in the cube seen along its grey axis, with red at the top."""
    return 0.866 * (blue - green), red - (green + blue) / 2
