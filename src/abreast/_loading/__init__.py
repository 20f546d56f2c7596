"""Models that are built on `meta`, and get their values after they have been wrapped."""
