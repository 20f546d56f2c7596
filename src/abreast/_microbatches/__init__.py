"""Micro-batches and replicas: a split transform above the place transform.

`choice` picks a call's transform. `exact` runs the model once, on tensors that a `group.StagedGroup` splits, and
`schedule` orders the pieces' work. `separate` runs the model once for each micro-batch.
"""
