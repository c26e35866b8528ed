"""The text of a conversation under a run's options: with the right template, or joined if there is none."""

from mixprep.encoding.spec import TokenizerSpec
from mixprep.errors import OptionError
from mixprep.recipes.chat.conversation import Conversation, Refusal, Rendered
from mixprep.recipes.chat.renderer import Renderer, remembered
from mixprep.recipes.chat.settings import template_date, template_variables
from mixprep.recipes.chat.template import Template
from mixprep.recipes.chat.turns import Markup
from mixprep.recipes.chat_options import ChatOptions


class Printer:
    def __init__(self, options: ChatOptions, spec: TokenizerSpec) -> None:
        today, self._name = template_date(options.template_date), spec.info.name
        sources = {
            name: text for name, text in spec.chat_templates.items() if name in ("default", "tool_use")
        }
        if spec.chat_templates and "default" not in sources:
            raise OptionError(
                f"tokenizer {self._name} has the chat templates {', '.join(spec.chat_templates)}, and no "
                "default. Give one with --chat-template FILE."
            )
        self._templates = {name: Template(text, today, spec.special_tokens) for name, text in sources.items()}
        used = {name for template in self._templates.values() for name in template.names}
        self._variables = template_variables(options.template_vars, used)
        self._markup = Markup(spec.added_tokens, spec.special_tokens.get("eos_token"))
        self._masks = options.train_on != "all"
        self._renderers: dict[tuple[str, str], Renderer] = {}
        if self._templates and self._masks:
            try:
                _ = self._renderer(Conversation([])).habits
            except Refusal as refusal:
                raise OptionError(
                    f"The assistant's turns can't be established in this chat template: {refusal}. "
                    "Give another with --chat-template, or train on all tokens with --train-on all."
                ) from refusal

    def joins(self, conversation: Conversation) -> bool:
        """Whether its text is just its messages end to end, which still need BOS and EOS."""
        return conversation.joinable and (not self._templates or len(conversation.messages) == 1)

    def text(self, conversation: Conversation) -> str:
        if self.joins(conversation):
            return "".join(message["content"] for message in conversation.messages)
        return self._renderer(conversation).text(conversation)[1]

    def __call__(self, conversation: Conversation) -> Rendered:
        if not self.joins(conversation):
            return self._renderer(conversation)(conversation)
        text, last = self.text(conversation), len(conversation.messages) - 1
        return Rendered(
            text, [((last,), (len(text) - len(conversation.messages[last]["content"]), len(text)))]
        )

    def _renderer(self, conversation: Conversation) -> Renderer:
        if not self._templates:
            raise OptionError(
                f"The rows are conversations, and there is no chat template to print them with (tokenizer "
                f"{self._name}). Give one with --chat-template FILE, or use an instruct model's tokenizer."
            )
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        own = conversation.variables
        return remembered(
            self._renderers,
            (name, repr(own)),
            lambda: Renderer(self._templates[name], self._variables | own, self._markup, self._masks),
        )
