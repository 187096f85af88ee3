"""The compute devices to test on, and a counter of host synchronisations."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operations for which the host would have to wait for a GPU."""

    SYNCHRONIZING_OPERATIONS = (
        "_local_scalar_dense",
        "nonzero",
        "masked_select",
        "_linalg_check_errors",
        "equal",
        "is_nonzero",
        "item",
    )

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        is_indexing = name.startswith("index") and isinstance(arguments[1], list | tuple)
        has_boolean_index = is_indexing and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if name in self.SYNCHRONIZING_OPERATIONS or has_boolean_index:
            self.counts[name] += 1
        return operation(*arguments, **(keywords or {}))
