"""What a workflow of your own works with: `async def my_workflow(episode: Episode)`."""

from rlcore.tasks.episodes.call_syntax import ToolCall
from rlcore.tasks.episodes.episode import Episode, LimitReached, Reply
from rlcore.tasks.episodes.workflow import workflow

__all__ = ["Episode", "LimitReached", "Reply", "ToolCall", "workflow"]
