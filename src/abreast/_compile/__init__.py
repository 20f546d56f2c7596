"""`abreast.compile`: record the operators that a function runs, and replay them without its Python.

    call 1, 2   observe   It runs eagerly, and `observer` notes which code runs and what cannot be replayed.
    call 3      record    A dry run gives the graph, which is compiled, tried, undone, and compared with the eager call.
    from then   replay    While the `guards` hold, the `program` runs in the function's place.

If only the function's last lines cannot be replayed, as when they log the loss, it is cut there. The head is replayed,
and the tail runs as Python. A condition on the data alone is computed ahead, by `branches`, and picks the recording.
`function` has the whole sequence.
"""
