"""What a resumable turn records beside its frames, and how a later attempt replays it."""
