"""`Executor`: maps a function of an engine over items, in this process or on remote workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corrsteer.engine.batching import TokenBudget
from corrsteer.models.sites import Positions
from corrsteer.prompts.formatting import PromptFormat

if TYPE_CHECKING:
    from corrsteer.engine.engine import Engine

# Receives the number of examples finished since the previous call.
ProgressCallback = Callable[[int], object]
# It may be pickled and retried, so it must be idempotent, and take and return CPU values.
type WorkFunction[Item, Result] = Callable[["Engine", Item, ProgressCallback], Result]
# Called inside a WorkFunction, it returns the local path of a shared directory.
DirectoryHandle = Callable[[], Path]


class Executor(ABC):
    tokenizer: Any
    end_tokens: list[int]
    budget: TokenBudget
    positions: Positions

    @abstractmethod
    def map[Item, Result](
        self,
        work: WorkFunction[Item, Result],
        items: Iterable[Item],
        on_progress: ProgressCallback = lambda _: None,
    ) -> Iterator[Result]:
        """Yield each item's result, in any order. Only a few items and results are buffered."""

    @abstractmethod
    def share_directory(self, directory: Path, files: Iterable[Path]) -> DirectoryHandle:
        """Make `files`, which are inside `directory`, readable wherever work runs."""

    def call[Result](self, function: Callable[["Engine"], Result]) -> Result:
        (result,) = self.map(lambda engine, *_: function(engine), [None])
        return result

    def decode_answer(self, prompt: PromptFormat, completion: Sequence[int]) -> str:
        return prompt.decode_answer(
            self.tokenizer, [t for t in completion if t not in self.end_tokens]
        )
