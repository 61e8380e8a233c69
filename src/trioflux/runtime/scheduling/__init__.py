"""Taking turns from their request, through the queue, to their end."""
