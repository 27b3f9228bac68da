"""What OpenAI's three dialects share: chat, Responses and embeddings."""
