"""DataParallel under torchrun: each rank holds one piece of every split tensor."""
