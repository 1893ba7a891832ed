"""A network learns to turn directions. One of them has a length of 0."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
dataset = torch.randn(32_000, 3)
dataset[23_365] = 0
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.Adam(model.parameters(), 0.01)

for (rays,) in DataLoader(TensorDataset(dataset), batch_size=32):
    directions = rays / rays.norm(dim=1, keepdim=True)
    loss = (model(directions) - directions.roll(1, 1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"the last loss is {loss.item():.4f}")
