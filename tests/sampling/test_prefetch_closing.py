import gc
import weakref

import numpy as np

from demoreel.loading.prefetch import prefetch


def test_closing_frees_the_batches_that_were_made_ahead_without_the_garbage_collector():
    made = []

    def start():
        made.append(weakref.ref(batch := np.zeros(1)))
        return [lambda: None], batch.copy

    gc.disable()
    try:
        batches = prefetch(iter(start, None), threads=1, ahead=2)
        next(batches)
        batches.close()
        assert [batch() for batch in made] == [None] * 3
    finally:
        gc.enable()
