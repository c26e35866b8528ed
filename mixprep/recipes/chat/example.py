"""A row of a conversation recipe on its way from the parser to the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixprep.dataset.side_columns import NO_TEXT, PlainText
from mixprep.recipes.accounting import Remark
from mixprep.recipes.chat.conversation import Conversation
from mixprep.recipes.chat.masking import Rendered
from mixprep.recipes.chat.tokens import Marked


@dataclass(slots=True)
class Example:
    """`conversations`, `texts` and `rendered` have one entry for a sequence, and two for a pair."""

    position: int
    """That of its input row in the batch."""
    conversations: Sequence[Conversation]
    plain_text: PlainText = NO_TEXT
    """That of the whole input row."""
    texts: Sequence[Marked] = ()
    remarks: Sequence[Remark] = ()
    turns_lost_text: int = 0
    rendered: Sequence[Rendered] = ()
    label: bool = True
    joined: bool = False
    """Whether it was printed with no template, and so still needs BOS and EOS."""
    lost_end_marker: bool = False
    shortened: bool = False
    cut: bool = False
    """Whether it was shortened by cutting its tokens, so that its messages say more."""
