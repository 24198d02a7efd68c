"""What `generate` and `chat` return. `--json` prints these."""

from typing import Literal

from pydantic import BaseModel

Stop = Literal["end", "max_tokens", "context"]


class Reply(BaseModel):
    text: str  # just as the model wrote it, control characters and all
    prompt_tokens: int
    tokens: int  # written, not counting the one that ends the text
    stop: Stop


class Conversation(BaseModel):
    replies: list[Reply]  # one for each message
