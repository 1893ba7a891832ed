"""Optimizers that evaluate the loss themselves, in the styles that libraries have."""

import torch
from torch.optim import Optimizer


class Sharpness(Optimizer):
    """It climbs along the present gradient, evaluates there, and steps an inner optimizer."""

    def __init__(self, weights, lr=0.05):
        super().__init__(weights, {"lr": lr})
        self.base_optimizer = torch.optim.Adam(self.param_groups, lr)
        self.param_groups, self.radius = self.base_optimizer.param_groups, 0.05

    @torch.no_grad()
    def climb(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["offset"] = 0.0 if each.grad is None else self.radius * each.grad
            each.add_(self.state[each]["offset"])
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.state[each]["offset"])
        self.base_optimizer.step()

    def step(self, closure=None):
        self.climb()
        with torch.enable_grad():
            closure()
        self.descend()


class Polyak(Optimizer):
    """It evaluates once, first, and takes its step size from the loss."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self, closure=None):
        loss, weights = closure(), self.param_groups[0]["params"]
        with torch.no_grad():
            size = 0.1 * loss / sum(each.grad.square().sum() for each in weights)
            for each in weights:
                each -= size * each.grad
        return loss


class GaussNewton(Optimizer):
    """It is given the data, leaves no gradient, and remembers its last loss in an attribute."""

    def __init__(self, model, refuses_nan=False):
        super().__init__(model.parameters(), {"damping": 1.0})
        self.model, self._refuses_nan = model, refuses_nan

    @torch.no_grad()
    def step(self, inputs, targets):
        if self._refuses_nan and inputs.isnan().any():
            raise torch.linalg.LinAlgError("the solver failed")
        (group,), residual = self.param_groups, targets - self.model(inputs)
        normal = inputs.T @ inputs + group["damping"] * torch.eye(inputs.shape[1])
        self.model.weight += torch.linalg.solve(normal, inputs.T @ residual).T
        group["damping"] /= 2
        self.loss = residual.square().sum()
        return self.loss
