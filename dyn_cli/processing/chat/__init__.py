"""From OpenAI's messages to the text of a prompt."""
