"""Following, pacing and stopping turns across the nodes of a shared store."""
