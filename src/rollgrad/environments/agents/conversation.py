"""An agent's requests and the replies to them, as a tree of tokens.

A request that repeats an earlier reply, with all that came before it, goes on from that reply's sampled ids. Any other
starts a new root. Each path from a root to a leaf is a branch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rollgrad.data.template_options import TemplateOptions, function_of
from rollgrad.data.thoughts import split_thinking
from rollgrad.environments.transcript import Transcript
from rollgrad.records import Message, Trajectory


@dataclass(frozen=True, eq=False)
class Node:
    """One reply, with what its request added to the conversation."""

    parent: "Node | None"
    options: TemplateOptions
    asked: list[Message]
    asked_ids: Sequence[int]  # of a root, the prompt
    reply: Trajectory  # its own part
    text: str  # as it was sampled
    message: Message  # as the agent got it
    children: list["Node"] = field(default_factory=list)

    @property
    def path(self) -> list["Node"]:
        """From its root to itself."""
        nodes = [self]
        while nodes[-1].parent:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    @property
    def ids(self) -> list[int]:
        """Of the whole conversation, to the end of this reply."""
        return [token for node in self.path for token in (*node.asked_ids, *node.reply.ids_array.tolist())]

    @property
    def messages(self) -> list[Message]:
        return [message for node in self.path for message in (*node.asked, node.message)]

    @property
    def routed_tokens(self) -> int:
        return sum(len(node.reply.routed_experts.ids) for node in self.path if node.reply.routed_experts)


class Conversation:
    def __init__(self) -> None:
        self.nodes: list[Node] = []  # in the order in which their replies ended

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        if node.parent:
            node.parent.children.append(node)

    def continued_by(self, messages: list[Message], options: TemplateOptions) -> tuple[Node | None, list[Message]]:
        """The latest reply that these messages go on from, if any, and the messages after it."""
        ends: dict[Node | None, int] = {None: 0}
        for node in self.nodes:
            if (start := ends.get(node.parent)) is not None and (node.parent or node.options == options):
                end = start + len(node.asked)
                repeats = end < len(messages) and all(map(_is_same, node.asked, messages[start:end]))
                if repeats and _is_echo(node.message, messages[end]):
                    ends[node] = end + 1

        def merit(node: Node) -> tuple[int, bool, bool, bool]:
            """Equal replies may differ in their thinking or their ids."""
            echo = messages[ends[node] - 1]
            same_ids, same_thinking = (
                node.message.get(key) == echo.get(key) for key in ("tool_calls", "reasoning_content")
            )
            return ends[node], same_ids, same_thinking, not node.children

        best = max((node for node in reversed(ends) if node), key=merit, default=None)
        return best, messages[ends[best] :]

    def branches(self, final: Node | None) -> Iterator[tuple[list[Node], Transcript]]:
        """Each branch, first one with the `final` reply. A reply is trained in the first branch that has it."""
        trained: set[Node] = set()
        leaves = (node for node in self.nodes if not node.children)
        for leaf in sorted(leaves, key=lambda leaf: (final not in leaf.path, leaf.ids)):
            transcript, path = Transcript(), leaf.path
            for node in path:
                transcript.add_observation(node.asked_ids if node.parent else ())
                transcript.add_reply(node.reply, trained=node not in trained)
            trained.update(path)
            yield path, transcript


def _is_same(one: Message, other: Message) -> bool:
    return (one["role"], one["content"], _calls(one)) == (other["role"], other["content"], _calls(other))


def _is_echo(reply: Message, sent: Message) -> bool:
    """Agents trim a reply, drop its thinking or the text beside its calls, and write its arguments anew."""
    texts = {sent["content"].strip(), split_thinking(sent["content"])[1].strip()}
    has_text = reply["content"].strip() in texts or (texts == {""} and "tool_calls" in reply)
    return sent["role"] == "assistant" and _calls(reply) == _calls(sent) and has_text


def _calls(message: Message) -> list[tuple[str, object]]:
    return [(call["name"], call["arguments"]) for call in map(function_of, message.get("tool_calls", ()))]
