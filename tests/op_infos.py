"""torch's own samples for its ops. Importing them takes seconds, so it waits for the first use."""

import functools

import pytest


@functools.cache
def op_infos():
    """Each `OpInfo`, by its full name."""
    # It needs `expecttest`, which an offline GPU machine may lack.
    op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    return {".".join(filter(None, (info.name, info.variant_test_name))): info for info in op_db}
