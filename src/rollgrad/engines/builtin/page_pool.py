"""Which sequences use which pages of the KV cache, and a tree of the pages by their tokens, for prefix caching."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from operator import attrgetter

PageTable = MutableSequence[int]  # the pages of one sequence, in order
_tokens_of = attrgetter("tokens")


def page_table() -> PageTable:
    return array("i")


@dataclass(eq=False)
class _Node:
    """A page whose keys and values are those of `tokens`, after the tokens of its ancestors."""

    page: int
    tokens: tuple[int, ...]  # fewer than a page holds only in a leaf, which its owner may be extending
    parent: "_Node | None"
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens

    def closest(self, tokens: tuple[int, ...]) -> tuple["_Node", int]:
        """The child that has the longest prefix in common with the tokens, and the length of that prefix."""
        index, best = bisect_left(self.children, tokens, key=_tokens_of), (self, 0)
        for child in reversed(self.children[max(index - 1, 0) : index + 1]):
            if child.tokens == tokens:
                return child, len(tokens)
            pairs = enumerate(zip(child.tokens, tokens, strict=False))
            common = next((at for at, (a, b) in pairs if a != b), min(len(child.tokens), len(tokens)))
            best = (child, common) if common > best[1] else best
        return best


@dataclass(frozen=True)
class Prefix:
    """The longest cached prefix of some tokens."""

    length: int
    pages: list[int]  # those that can be used as they are
    to_copy: int | None  # one that has the prefix's last tokens, but is in use or goes on with others


class PagePool:
    """Hands out pages by reference count. One that no sequence uses stays cached until its memory is needed."""

    def __init__(self, capacity: int, page_size: int) -> None:
        self.capacity, self.page_size = capacity, page_size
        self._references: list[int] = []  # of each page that has ever been handed out
        self._free: list[int] = []
        # Cached pages that no sequence uses, least recently used first. Only the kept ones are worth more memory.
        self._disposable: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._root = _Node(-1, (), None)
        self._nodes: dict[int, _Node] = {}

    @property
    def touched(self) -> int:
        """How many pages need memory: they are numbered from 0."""
        return len(self._references)

    @property
    def available(self) -> int:
        return self.capacity - self.touched + len(self._free) + len(self._disposable) + len(self._kept)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def find(self, tokens: tuple[int, ...]) -> Prefix:
        node, pages = self._root, list[int]()
        while True:
            start = len(pages) * self.page_size
            node, common = node.closest(tokens[start : start + self.page_size])
            if common < self.page_size:
                break
            pages.append(node.page)
        if common and common == len(node.tokens) and not self._references[node.page]:
            return Prefix(start + common, [*pages, node.page], None)
        return Prefix(start + common, pages, node.page if common else None)

    def grow(self, table: PageTable, tokens: int, prefix: Prefix | None = None) -> bool:
        """Gives the table pages for this many tokens, or returns False and changes nothing.

        An empty table starts with the pages of `prefix`. The caller then copies `prefix.to_copy` to the next.
        """
        shared = prefix.pages if prefix else []
        new = self.pages_for(tokens) - len(table) - len(shared)
        if new + sum(not self._references[page] for page in shared) > self.available:
            return False
        table.extend(map(self._acquire, shared))
        if prefix and prefix.to_copy is not None:  # the next request may well begin with it too
            self._release(self._acquire(prefix.to_copy), keep=True)
        table.extend(self._acquire(self._unused_page()) for _ in range(new))
        return True

    def commit(self, table: PageTable, tokens: tuple[int, ...]) -> None:
        """Lets `find` see that the table's pages hold these tokens."""
        parent = self._root
        for index in range(self.pages_for(len(tokens))):
            node = self._nodes.get(page := table[index])
            if node is None or len(node.tokens) < self.page_size:
                if node:
                    self._unlink(node)
                own = tokens[index * self.page_size : (index + 1) * self.page_size]
                node, common = parent.closest(own)
                if common == self.page_size:  # with two such pages, `find` could follow the wrong one
                    table[index] = self._acquire(node.page)
                    self._release(page, keep=False)
                else:
                    node = self._nodes[page] = _Node(page, own, parent)
                    insort(parent.children, node, key=_tokens_of)
            parent = node

    def release(self, table: PageTable, keep: int) -> None:
        """Empties the table. Its first `keep` tokens are likely to be asked for again."""
        while table:  # from its end, so that a page is evicted before those that it follows
            page = table.pop()
            self._release(page, keep=len(table) * self.page_size < keep)

    def _acquire(self, page: int) -> int:
        self._disposable.pop(page, None)
        self._kept.pop(page, None)
        self._references[page] += 1
        return page

    def _release(self, page: int, *, keep: bool) -> None:
        self._references[page] -= 1
        if self._references[page]:
            return
        if page in self._nodes:
            (self._kept if keep else self._disposable)[page] = None
        else:
            self._free.append(page)

    def _unused_page(self) -> int:
        if not self._free and not self._disposable and self.touched < self.capacity:
            self._references.append(0)
            return self.touched - 1
        if not self._free:
            self._evict(self._nodes[next(iter(self._disposable or self._kept))])
        return self._free.pop()

    def _evict(self, node: _Node) -> None:
        """With its descendants, which no sequence can be using either."""
        evicted = [node]
        for each in evicted:
            evicted += each.children
        for each in reversed(evicted):
            self._unlink(each)
            del (self._kept if each.page in self._kept else self._disposable)[each.page]
            self._free.append(each.page)

    def _unlink(self, node: _Node) -> None:
        assert node.parent is not None
        siblings = node.parent.children
        del siblings[siblings.index(node, bisect_left(siblings, node.tokens, key=_tokens_of))]
        del self._nodes[node.page]
