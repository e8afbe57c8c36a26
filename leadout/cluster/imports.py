"""Makes the large imports quicker."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_without_gc() -> Iterator[None]:
    """Pause garbage collection for a block of imports, and then exempt what they have made from it.

    torch and transformers make a million objects that last as long as the process. The collector would go
    through them again and again, which takes a quarter of their import time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or extension modules, such as Triton's, report leaks at exit
