"""Memoisation for functions that check a user's arguments, which eager code calls all the time.

`functools.lru_cache` cannot serve these. Lists and slices have no hash, and it takes `(1, 0.0)` for
`(True, -0.0)`, of which only one may be valid.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from nnc.native import calls

Subject = TypeVar("Subject")
Result = TypeVar("Result")
_MOST_ENTRIES = 4096


def memoized(function: Callable[[Subject, Any], Result]) -> Callable[[Subject, Any], Result]:
    """Caches `function(subject, arguments)`, where `subject` is hashable and the result immutable.

    Only plain arguments are cached: Python's numbers, text, None and `...`, also within tuples,
    lists, dicts and slices.
    """
    cache: dict[object, Result] = {}
    plain_key = calls.plain_key

    @functools.wraps(function)
    def cached(subject: Subject, arguments: Any) -> Result:
        key = subject, plain_key(arguments)
        if (result := cache.get(key)) is None:
            result = function(subject, arguments)
            if len(cache) >= _MOST_ENTRIES:
                cache.clear()
            if key[1] is not None:
                cache[key] = result
        return result

    return cached
