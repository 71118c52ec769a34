"""The files of `torch.save`, and the distributed checkpoints that are made of them."""
