"""Benchmarks. Run them with `make bench`, or some with `make bench ONLY="ensembles"`."""
