"""Small questions about FX nodes, ops and fake tensors, which all of the frontend asks."""
