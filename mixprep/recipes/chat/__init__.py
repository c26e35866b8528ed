"""Conversations, from a raw row to tokens. recipes.py takes each row through the other files, in this order:

- parsing.py, messages.py, responses.py: columns and messages in any known form become a `Conversation`.
  given.py adds what options give to the prompt, and candidates.py chooses among scored answers. media.py
  refuses the rows that need an image or a sound.
- quoting.py, answers.py: which control tokens are only quoted, and which turns are broken.
- rendering.py, template.py: the chat template prints it.
- masking.py: where a conversation is split, and which spans of its text are trained. delimited.py spares it
  most of its renders, with the same result.
- checks.py: what in the result deserves a warning.
- tokens.py: text and spans become ids and labels.
- kept_text.py: what a trainer needs to get the same from the stored messages.

plain.py and tracing.py are a short cut through the first steps for the simplest chats, with the same result.
"""
