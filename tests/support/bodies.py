"""A request body with the fields that the sending routes need, for fuzzers to mutate."""

USER_MESSAGE = {"id": "m", "role": "user", "content": "a", "parts": [{"type": "text", "text": "a"}]}
VALID_BODY = {"content": "a", "message": "a", "interrupt_id": "i", "decision": "approve", "id": "c"}
VALID_BODY |= {
    "threadId": "t",
    "runId": "r",
    "model": "m",
    "messages": [USER_MESSAGE],
    "history": [USER_MESSAGE],
}
