"""`openai:` and `decisions:` reach a model over HTTP."""
