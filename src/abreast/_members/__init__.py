"""From N modules to one that holds their stacks, and running it: fused, or member by member."""
