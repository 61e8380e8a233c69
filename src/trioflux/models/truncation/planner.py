"""Choosing what each retry of a rejected prompt omits."""

from collections.abc import Iterator

from trioflux.core.errors import UpstreamError
from trioflux.models import history
from trioflux.models.errors import ContextOverflow, Refused, UnexplainedRejection
from trioflux.models.prompt import Prompt
from trioflux.models.truncation.selection import (
    Selection,
    estimate_total_size,
    has_unanswered_messages,
    iter_file_omissions,
    iter_overflow_retries,
    iter_rejection_retries,
    iter_truncations,
)
from trioflux.session.turn import Turn

# A shorter history fits in any context, so its rejection has another cause.
_MIN_OVERFLOW_CHARACTERS = 512


class RetryPlanner:
    """Chooses the selection for each retry of one model call.

    `max_accepted_size` is the estimated size of the longest history that the model has answered.

    Attributes:
        is_cacheable: Whether later calls should reuse the latest selection, if it succeeds.
    """

    def __init__(
        self, turn: Turn, prompt: Prompt, is_history: bool, max_accepted_size: int
    ) -> None:
        self.is_cacheable = True
        self._turn, self._prompt, self._is_history = turn, prompt, is_history
        self._max_accepted_size = max(max_accepted_size, _MIN_OVERFLOW_CHARACTERS)
        self._overflow_retries: Iterator[Selection] | None = None
        self._rejection_retries: Iterator[Selection] | None = None

    def get_next_selection(self, error: UpstreamError, selection: Selection) -> Selection | None:
        """Return the selection to try after `selection` failed with `error`, or None."""
        if isinstance(error, ContextOverflow):
            self._overflow_retries = self._overflow_retries or self._plan_overflow(selection)
            self._rejection_retries = None
            return next(self._overflow_retries, None)
        self._rejection_retries = self._rejection_retries or self._plan_rejection(error, selection)
        return next(self._rejection_retries, None)

    def _plan_overflow(self, selection: Selection) -> Iterator[Selection]:
        yield from iter_overflow_retries(self._prompt, selection, self._is_history)
        # The newest turn alone is too large, so one of its files may be the cause.
        without_files = None
        for without_files in iter_file_omissions(self._prompt, selection, includes_text=True):
            yield without_files
        if without_files:
            yield from iter_truncations(self._prompt.messages, without_files)

    def _plan_rejection(self, error: UpstreamError, selection: Selection) -> Iterator[Selection]:
        messages, is_refused = self._prompt.messages, isinstance(error, Refused)
        is_unexplained = isinstance(error, UnexplainedRejection)
        file_omissions = list(iter_file_omissions(self._prompt, selection, includes_text=False))
        truncations = []
        if is_unexplained and self._is_longer_than_accepted(selection):
            truncations = list(iter_truncations(messages, selection))
        if not is_refused and (file_omissions or truncations):
            # These omissions are cached, so first rule out that the rejection is temporary.
            yield selection
        yield from file_omissions
        if not (is_refused or is_unexplained):
            return
        if self._is_history:
            is_repeated = history.is_after_refusal(self._turn.messages) or (
                is_unexplained and has_unanswered_messages(messages)
            )
            was_cacheable = self.is_cacheable
            self.is_cacheable &= is_refused  # the cause is a guess, so the next call sends all
            yield from iter_rejection_retries(
                messages, selection, is_repeated=is_repeated and not truncations
            )
            self.is_cacheable = was_cacheable
        yield from truncations

    def _is_longer_than_accepted(self, selection: Selection) -> bool:
        return estimate_total_size(selection.apply(self._prompt.messages)) > self._max_accepted_size
