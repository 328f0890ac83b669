"""A compiled function that is saved whole gives the right answer, however it was found."""

import uuid

import torch

from colorscout.model.saved_functions import SavedFunction


def scale_sum(x, factor):
    return (x * factor).sum()


def create_loaded_function(key, *arguments):
    function = SavedFunction(scale_sum, key)
    function.load_or_compile(*arguments)
    return function


def test_saved_function_is_reused_only_while_it_is_right():
    key, x = uuid.uuid4().hex, torch.arange(4.0)
    first = create_loaded_function(key, x, 2)
    assert first(x, 2) == 12
    saved_at = first.path.stat().st_mtime_ns
    assert create_loaded_function(key, x, 2)(x + 1, 2) == 20
    assert first.path.stat().st_mtime_ns == saved_at  # so it was loaded, not compiled

    assert first(x, 3) == 18  # a constant changed after loading
    assert create_loaded_function(key, x, 3)(x, 3) == 18  # the key missed a constant
    first.path.write_bytes(b"truncated")
    assert create_loaded_function(key, x, 2)(x, 2) == 12
    first.path.unlink()
