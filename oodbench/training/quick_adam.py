"""Adam's fused kernel without torch's bookkeeping, which takes several times as long as updating a linear head."""

from typing import Any

import torch
from torch.optim import Adam, Optimizer


def quicken(optimizer: Optimizer) -> None:
    """The results stay the same. Any step but a plain one, such as the first or one with hooks, goes the usual way."""
    if type(optimizer) is not Adam or "step" in vars(optimizer):  # A scheduler wraps the method there.
        return
    usual_step = optimizer.step

    def step(*closure: Any, **options: Any) -> Any:
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        group, *others = optimizer.param_groups
        is_plain = group["fused"] and not (group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"])
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        states = [optimizer.state[parameter] for parameter in parameters]
        if closure or options or has_hooks or others or not (is_plain and states and all(states)):
            return usual_step(*closure, **options)
        counts, means, squares = ([state[key] for state in states] for key in ("step", "exp_avg", "exp_avg_sq"))
        with torch.no_grad():
            torch._foreach_add_(counts, 1)
            torch._fused_adam_(
                *(parameters, [parameter.grad for parameter in parameters], means, squares, [], counts),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
            )
        return None

    vars(optimizer)["step"] = step
