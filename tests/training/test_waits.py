"""How often a step under `run --guard` waits for a GPU."""

import pytest
import torch
from torch.utils.data import DataLoader

from numguard.training.unasked.every_optimizer import EveryOptimizer, Settings
from tests.mock_gpu import journal
from tests.training.runs import make_model

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize("backend", ["cuda"])
@pytest.mark.parametrize(
    ("fused", "scaled", "rewind"),
    [(True, False, None), (True, True, 100), (False, False, None), (False, True, 100)],
)
def test_none_with_a_fused_optimizer_and_one_with_another(fused, scaled, rewind):
    guards = EveryOptimizer(Settings(rewind=rewind))
    try:
        model, scaler = make_model(), torch.amp.GradScaler("cuda", 8.0, enabled=scaled)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
        with torch.device("cpu"):
            batches = iter(DataLoader(torch.randn(6, 4, 5).cuda(), batch_size=None))
        for index, batch in enumerate(batches):
            torch.cuda.synchronize()  # a fused step reads the verdict of the one before
            optimizer.zero_grad()
            scaler.scale(model(batch).sum()).backward()
            if index < 2 or not (fused or journal.IS_MOCK):
                scaler.step(optimizer), scaler.update()
                continue
            with journal.no_wait() if fused else journal.recording() as seen:
                scaler.step(optimizer), scaler.update()
            assert fused or seen.waits == 1
        assert guards.finish().steps == 6
    finally:
        guards.close()
