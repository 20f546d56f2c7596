"""Other libraries' training loops, on abreast's wrappers. Each module imports its own library, and this one none."""
