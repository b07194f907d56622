"""`functools.cached_property` without the lock that Python 3.11 gives it.

All instances share that lock. With Pyro's it can deadlock two threads, and a fork inherits it held.
"""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, func: Any) -> None:
            super().__init__(func)
            self.lock = nullcontext()
