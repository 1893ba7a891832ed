"""A run that ends in NaN, since one point of its fourth batch has a depth of 0."""

import torch

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
batches = torch.ones(5, 8, 3)
batches[3, 6, 2] = 0
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())

for points in batches:
    pixels = points[:, :2] / points[:, 2:]
    loss = model(pixels).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss:", loss.item())
