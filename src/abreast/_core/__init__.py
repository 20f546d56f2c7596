"""What every capability shares. Imports nothing else from abreast."""
