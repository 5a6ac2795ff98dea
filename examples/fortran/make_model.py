"""Writes surrogate.pt2, the untrained model of burgers.f90, into the current folder."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(17, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1))
cells = {0: torch.export.Dim.DYNAMIC}
program = torch.export.export(model, (torch.zeros(4, 17),), dynamic_shapes=(cells,))
torch.export.save(program, "surrogate.pt2")
