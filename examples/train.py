"""A run that ends in NaN, since one point of its fourth batch has a depth of 0."""

import torch
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
cloud = torch.ones(800, 3)
cloud[30, 2] = 0
model = torch.nn.Linear(2, 1, device=device)
optimizer = torch.optim.Adam(model.parameters())

for (points,) in DataLoader(TensorDataset(cloud), batch_size=8):
    pixels = points[:, :2] / points[:, 2:]
    loss = model(pixels.to(device)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss:", loss.item())
