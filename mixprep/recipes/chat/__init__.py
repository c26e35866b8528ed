"""Conversations, from a raw row to tokens. recipes.py takes each row through the other files, in this order:

- parsing.py, messages.py: columns and messages in any known form become a `Conversation`.
- rendering.py, template.py: the chat template prints it.
- masking.py: which spans of that text are trained.
- checks.py: what in the result deserves a warning.
- tokens.py: text and spans become ids and labels.

plain.py and tracing.py are a short cut through the first four for the simplest chats, with the same result.
"""
