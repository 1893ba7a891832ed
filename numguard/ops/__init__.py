"""The public ops: arguments, `torch.library` registration and autograd."""
