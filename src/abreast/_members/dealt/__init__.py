"""`devices=`: each device, or each rank, has a block of the members and runs it as a subset.

The one module holds dealt tensors, whose pieces are the blocks' stacks. So no weight has to move, whatever the members'
code does, and attributes, hooks and modes are kept once for all.
"""
