"""Run: the transform that puts each operation where its weights are. It needs only a `Plan`."""
