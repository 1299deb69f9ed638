import pytest
import torch

from oodbench.training.quick_adam import quicken


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1, "betas": (0.5, 0.9)}, {"amsgrad": True}])
def test_it_equals_torch_s_adam_bit_for_bit(settings):
    weights = []
    for quick in (False, True):
        torch.manual_seed(0)
        head, hooked = torch.nn.Linear(5, 3), []
        optimizer = torch.optim.Adam(head.parameters(), 0.01, fused=True, **settings)
        if quick:
            quicken(optimizer)
        for step in range(12):
            if step == 4:
                optimizer.state.clear()
                optimizer.param_groups[0]["lr"] = 0.1
            if step == 10:
                optimizer.register_step_post_hook(lambda *_, calls=hooked: calls.append(True))
            head.bias.requires_grad_(step != 7)
            head(torch.randn(4, 5)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert len(hooked) == 2
        weights.append(head.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
