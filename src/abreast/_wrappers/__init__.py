"""The modules that users wrap their models in."""
