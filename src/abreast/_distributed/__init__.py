"""DataParallel under torchrun: each rank holds one piece of every split tensor.

`ranks.Ranks` runs a call: the ranks compare their arguments (`agreement`), run the model under a `RankTransform`, whose
rules reach other ranks through `group` and `collectives`, and average the parameters' gradients (`reducer` or `fsdp`).
"""
